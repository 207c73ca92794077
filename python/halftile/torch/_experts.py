"""transformers' mixtures of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._layers import Layer
from ._linear import linear, stored_linear
from ._routes import has_kernel, needs_gradient
from .quantized.tensor import Fp8Tensor


class Experts(Layer):
    """A mixture of experts, whose weights are stacks of matrices."""

    halftile_kind = "experts"
    halftile_weights = ("gate_up_proj", "up_proj", "down_proj")

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        weights = self.gate_up_proj if self.has_gate else self.up_proj, self.down_proj
        if not needs_gradient(*weights) and (
            isinstance(weights[1], Fp8Tensor)
            or (has_kernel(hidden_states, weights[1]) and not torch.compiler.is_compiling())
        ):
            return _mix_experts(self, hidden_states, top_k_index, top_k_weights)
        return super().forward(hidden_states, top_k_index, top_k_weights)


@torch.compiler.disable
def _mix_experts(layer: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    experts, order = chosen.flatten().sort(stable=True)
    used, counts = (t.tolist() for t in experts.unique_consecutive(return_counts=True))
    if not used:
        return torch.zeros_like(x)

    def project(name: str, rows: Tensor) -> Tensor:
        weight, bias = (
            getattr(layer, name),
            getattr(layer, f"{name}_bias") if layer.has_bias else None,
        )
        return torch.cat(
            [
                _expert_linear(layer, part, weight, None if bias is None else bias[expert], expert)
                for expert, part in zip(used, rows.split(counts))
            ]
        )

    rows = x[order // chosen.shape[-1]]
    if layer.has_gate:
        inner = layer._apply_gate(project("gate_up_proj", rows))
    else:
        inner = layer.act_fn(project("up_proj", rows))
    outs = project("down_proj", inner)[order.argsort()].unflatten(0, chosen.shape)
    return (outs.float() * shares[..., None]).sum(1).to(x.dtype)


def _expert_linear(
    layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, expert: int
) -> Tensor:
    if isinstance(weight, Fp8Tensor) and weight.is_cpu and has_kernel(x, bias):
        return stored_linear(
            x, weight.matrices[expert], bias, layer.halftile_math, layer.is_transposed
        )
    return linear(x, weight[expert], bias, layer.halftile_math, layer.is_transposed)
