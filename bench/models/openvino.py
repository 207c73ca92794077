"""A PyTorch model under OpenVINO: converted once, and compiled for each shape."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ..capture import Inputs
from ..environment import held_to_avx2
from ..peers.openvino import NATIVE, new_request, ov
from .race import OPENVINO, Contender, Model, calling

PRECISION = "bf16" if "BF16" in NATIVE and not held_to_avx2() else "f32"
BUCKET_SIZES = 1, 2, 4, 8


class _Positional(torch.nn.Module):
    def __init__(self, model: Model, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs)))[0]


def convert(model: Model, example: Inputs, axes: Sequence[int]) -> Any:
    """The steps of `openvino.convert_model`, whose module sends telemetry as it is imported.

    The inputs' sizes may change along `axes`.
    """
    from openvino._offline_transformations import apply_moc_transformations
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    inputs = tuple(example.values())
    free = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _ in inputs)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        wrapped = _Positional(model, list(example))
        program = torch.export.export(wrapped, inputs, dynamic_shapes=(free,))
    front_end = ov.frontend.FrontEndManager().load_by_framework("pytorch")
    decoder = TorchFXPythonDecoder.from_exported_program(program)  # `load` does not keep it alive
    converted = front_end.convert(front_end.load(decoder))
    apply_moc_transformations(converted, cf=False, smart_reshape=True)
    return converted


def _tensors(inputs: Inputs) -> dict[int, Any]:
    return {index: ov.Tensor(x.contiguous().numpy()) for index, x in enumerate(inputs.values())}


def _infer(request: Any) -> None:
    """The wrapper's own infer would convert the inputs and copy the outputs."""
    ov._pyopenvino.InferRequest.infer(request, {}, True, False)


def _output(request: Any) -> torch.Tensor:
    return torch.from_numpy(request.get_output_tensor().data)


def at_static_shape(converted: Any, inputs: Inputs) -> Contender:
    model = converted.clone()
    model.reshape({index: list(x.shape) for index, x in enumerate(inputs.values())})
    request = new_request(model, PRECISION)
    request.set_input_tensors(_tensors(inputs))
    return calling(OPENVINO, partial(_infer, request), partial(_output, request))


def in_sorted_buckets(converted: Any, inputs: Inputs) -> Iterator[Contender]:
    """Each bucket is padded to its longest text. Sorting and cutting are not timed."""
    request, lengths = new_request(converted, PRECISION), inputs["attention_mask"].sum(1)

    def contender(size: int) -> Contender:
        groups = lengths.argsort().split(size)
        buckets = [
            _tensors({name: x[rows, : lengths[rows].max()] for name, x in inputs.items()})
            for rows in groups
        ]

        def infer(bucket: dict[int, Any]) -> None:
            request.set_input_tensors(bucket)
            _infer(request)

        def answer() -> torch.Tensor:
            texts: dict[int, torch.Tensor] = {}
            for rows, bucket in zip(groups, buckets):
                infer(bucket)
                texts |= dict(zip(rows.tolist(), _output(request).clone()))
            return torch.cat([texts[row][:length] for row, length in enumerate(lengths)])

        return calling(OPENVINO, lambda: list(map(infer, buckets)), answer)

    return map(contender, BUCKET_SIZES)
