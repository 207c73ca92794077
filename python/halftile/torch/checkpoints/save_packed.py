"""A model's tensors as compressed-tensors' packed formats hold them.

transformers unpacks the weights of `nn.Linear`, and of experts that the files hold one by one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..quantized.groups import Groups
from ..quantized.packed import split_packed
from ..quantized.quantize import STACK_NAMES
from ..quantized.tensor import QuantizedTensor, has_codes
from .layout import Layout, Rename
from .packed_form import PackedForm, forms_of
from .readable import opens_packed, packable_layers, packed_targets


@dataclass
class _Weight:
    """One of the model's, which transformers could unpack."""

    matrices: dict[str, Groups]  # by their keys in the files
    like: Tensor

    @property
    def first(self) -> Groups:
        return next(iter(self.matrices.values()))

    def fits(self, form: PackedForm) -> bool:
        # For experts, transformers would drop all but the codes and their groups' scales.
        is_dropped = self.like.ndim == 3 and (form.has_zero or form.format == "nvfp4")
        return not is_dropped and all(map(form.can_hold, self.matrices.values()))

    def bits_saved(self, form: PackedForm) -> float:
        bits = form.bits(self.first)
        return self.like.numel() * (8 * self.like.dtype.itemsize - bits) * self.fits(form)


def _matrix(tensor: Tensor) -> Groups | None:
    if not (has_codes(tensor) and isinstance(w := tensor.stored, Groups)):
        return None
    is_per_tensor = w.tensor_scale is None or w.tensor_scale.numel() == 1
    return w if tensor.ndim == 2 and w.is_by_rows and is_per_tensor else None


def _is_stack(key: str, tensor: Tensor) -> bool:
    return key.rpartition(".")[2] in STACK_NAMES and tensor.ndim == 3


def _linear_layers(model: PreTrainedModel) -> set[str]:
    named = model.named_modules(remove_duplicate=False)
    return {name for name, module in named if isinstance(module, nn.Linear)}


def _ignored(model: PreTrainedModel, kept: set[str]) -> list[str]:
    """The layers that are not packed, also as a class with or without a head would name them."""
    layers, prefix = _linear_layers(model), f"{model.base_model_prefix}."
    names = {name for name in layers if f"{name}.weight" not in kept}
    if model.base_model is model:
        others = {prefix + name for name in names}
    else:
        others = {name.removeprefix(prefix) for name in names}
    return sorted(names | (others - layers))


def _values(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {k: t.dequantize() if isinstance(t, QuantizedTensor) else t for k, t in tensors.items()}


def _candidates(
    model: PreTrainedModel, renamed: dict[str, Any], stacks: dict[str, Tensor], rename: Rename
) -> dict[str, _Weight]:
    """By the model's own keys."""
    targets, found = packed_targets(model, renamed), {}
    if targets is None or not opens_packed(model):
        return {}
    layers = packable_layers(model, _linear_layers(model))
    for key, target in targets.items():
        if target.removesuffix(".weight") in layers and (w := _matrix(renamed[key])):
            found[target] = _Weight({key: w}, renamed[key])
    for target, stack in stacks.items():
        pieces = rename({target: stack}) if has_codes(stack) else {}
        matrices = {k: w for k, t in pieces.items() if k.endswith(".weight") and (w := _matrix(t))}
        if 0 < len(matrices) == len(pieces):
            found[target] = _Weight(matrices, stack)
    return found


def packed_layout(model: PreTrainedModel, state: dict[str, Any], rename: Rename) -> Layout:
    """In the form that gives the smallest files. Weights that it cannot hold are values."""
    stacks = {key: tensor for key, tensor in state.items() if _is_stack(key, tensor)}
    renamed = rename({key: tensor for key, tensor in state.items() if key not in stacks})
    weights = _candidates(model, renamed, stacks, rename)
    forms = {form for weight in weights.values() for form in forms_of(weight.first)}
    savings = {form: sum(w.bits_saved(form) for w in weights.values()) for form in forms}
    form = max(sorted(forms, key=str), key=savings.__getitem__, default=None)
    kept = {key: weight for key, weight in weights.items() if form and weight.fits(form)}
    if form is None or not kept:
        return Layout(_values(rename(state)), None, set())

    packed: dict[str, Tensor] = {}
    for weight in kept.values():
        for key, w in weight.matrices.items():
            renamed.pop(key, None)
            packed |= split_packed(key, w.refine(form.group_of(w)), weight.like.dtype)
    # Plain experts stay stacked, since transformers would skip them among packed ones.
    plain = renamed | {key: stack for key, stack in stacks.items() if key not in kept}
    return Layout(_values(plain) | packed, form.config(_ignored(model, set(kept))), set(kept))
