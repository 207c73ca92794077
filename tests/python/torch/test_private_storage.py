"""The private names of torch and transformers that quantized weights and checkpoints rely on."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from halftile.torch import _private

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    __torch_function__ = _private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        assert operator is _private.TO_COPY
        return torch.ones(args[0].shape, dtype=kwargs["dtype"])


def test_a_wrapper_sees_operators_and_has_no_memory():
    tensor = _private.new_wrapper(Wrapper, (2, 3), "nothing here", strides=(1, 2))
    assert tensor.stride() == (1, 2)
    assert type(tensor.half()) is torch.Tensor
    with pytest.raises(RuntimeError, match="nothing here"):
        tensor.data_ptr()


def test_written_arguments():
    assert _private.written_arguments(aten.add_.Tensor, ["a", "b"], {}) == ["a"]
    assert _private.written_arguments(aten.add.out, ["a", "b"], dict(out="c")) == ["c"]
    assert _private.written_arguments(aten.t.default, ["a"], {}) == []


@pytest.mark.parametrize("assign", [False, True])
def test_load_hooks(assign):
    layer, seen = nn.Linear(2, 2), []

    def hook(module, state, prefix, metadata, *_):
        seen.append(_private.is_assigning(metadata))

    layer.register_load_state_dict_pre_hook(lambda *_: seen.append("later"))
    assert not _private.has_load_hook(layer, hook)
    _private.prepend_load_hook(layer, hook)
    assert _private.has_load_hook(layer, hook)
    layer.load_state_dict(layer.state_dict(), assign=assign)
    assert seen == [assign, "later"]


def test_finding_a_file(tmp_path):
    (tmp_path / "there").touch()
    assert _private.find_file(str(tmp_path), "there") == str(tmp_path / "there")
    assert _private.find_file(str(tmp_path), "absent") is None


def test_what_transformers_leaves_out_of_a_save(tiny, tmp_path):
    model = tiny("llama")
    model._keys_to_ignore_on_save = {"lm_head.weight"}
    model.save_pretrained(tmp_path)
    left_out = model.state_dict().keys() - load_file(tmp_path / "model.safetensors").keys()
    assert left_out == set(_private.keys_not_to_save(model))
    assert not _private.saves_only_an_adapter(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert _private.saves_only_an_adapter(model)
