"""Optimizers that train 16-bit parameters with no float32 copy of them.

An update that is less than half the gap between two 16-bit values is lost by rounding to nearest.
These round stochastically, so that it counts on average. The state of bfloat16 and float16
parameters is bfloat16, and is rounded the same way. That of float32 parameters is float32.

>>> import torch, halftile.torch as htt
>>> weights = torch.ones(10_000, dtype=torch.bfloat16)
>>> weights.grad = torch.ones_like(weights)
>>> htt.optim.SGD([weights], lr=0.001).step()
>>> round(weights.float().mean().item(), 3)
0.999
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .._builtin import builtin
from .._stream import Stream
from ._routes import MAX_RANK, are_plain_floats
from .quantized.tensor import Fp8Tensor

__all__ = ["SGD", "AdamW"]

Group: TypeAlias = dict[str, Any]

# Of the state_dict's keys, and of which random bits round which element.
STATE_VERSION = 1


@builtin
def _adamw(
    parameter: Tensor,
    gradient: Tensor,
    step: int,
    stream: Stream,
    maximize: bool,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    eps: float,
    mean: Tensor,
    mean_square: Tensor,
    max_mean_square: Tensor | None,
) -> None:
    """`ht_adamw`."""


@builtin
def _sgd(
    parameter: Tensor,
    gradient: Tensor,
    step: int,
    stream: Stream,
    maximize: bool,
    lr: float,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    velocity: Tensor | None,
) -> None:
    """`ht_sgd`."""


def _is_ours(parameter: Tensor) -> bool:
    return are_plain_floats((parameter,))


def _state_type(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype is torch.float32 else torch.bfloat16


def _zeros(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=_state_type(parameter))


class _Stochastic(torch.optim.Optimizer):
    """Each group has a random stream, which is saved among its options."""

    _stock: ClassVar[Callable[..., torch.optim.Optimizer]]

    def __init__(self, *args: Any, seed: int = 0, **kwargs: Any) -> None:
        if kwargs.get("differentiable"):
            raise ValueError("halftile.torch.optim: a step that rounds is not differentiable")
        self._first_seed = Stream(seed).seed
        super().__init__(*args, **kwargs)
        self._step_supports_amp_scaling = False  # so GradScaler unscales, even with fused=True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_first_seed": self._first_seed}

    def add_param_group(self, param_group: Group) -> None:
        seed = (self._first_seed + len(self.param_groups)) % 2**64
        super().add_param_group(param_group)
        for key, value in (("halftile_version", STATE_VERSION), ("seed", seed), ("offset", 0)):
            param_group.setdefault(key, value)

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group, stream: Stream) -> None:
        raise NotImplementedError

    @_disable_dynamo  # the public one would import the compiler along with this module
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have gradients, and returns what `closure` did."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group, ours, others in list(self._share_out()):
                stream = Stream(group["seed"], group["offset"])
                try:
                    for parameter, gradient in ours:
                        self._update(parameter, gradient, group, stream)
                finally:
                    group["offset"] = stream.offset
                if others:
                    stock = type(self)._stock([group | {"params": others, "fused": None}])
                    stock.state = self.state
                    stock.step()
        return loss

    def _share_out(self) -> Iterator[tuple[Group, list[tuple[Tensor, Tensor]], list[Tensor]]]:
        """Each group's work: parameters and gradients for halftile, and parameters for PyTorch."""
        for group in self.param_groups:
            ours, others = [], []
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if _is_ours(parameter):
                    ours.append(
                        (parameter, gradient.to_dense() if gradient.is_sparse else gradient)
                    )
                elif isinstance(parameter, Fp8Tensor):
                    raise TypeError(
                        "halftile.torch.optim: a weight that is frozen in FP8 has a gradient, but "
                        "cannot be trained; leave its requires_grad off"
                    )
                elif parameter.element_size() > 2:
                    others.append(parameter)
                else:
                    raise TypeError(
                        f"halftile.torch.optim: only plain tensors on the CPU, of up to {MAX_RANK} "
                        f"axes, can be rounded stochastically, not a {type(parameter).__name__} "
                        f"of {parameter.dtype} with {parameter.ndim} on {parameter.device}"
                    )
            yield group, ours, others

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a `state_dict` of this class, or of PyTorch's of the same name."""
        held: dict[Tensor, dict[str, Any]] = {}

        # PyTorch would cast the state to the parameter's type, and float16 would flush it.
        def hold_back(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            state, groups = dict(saved["state"]), list(saved["param_groups"])
            for index, (own, group) in enumerate(zip(self.param_groups, groups)):
                groups[index] = _with_stream(group, own)
                for parameter, key in zip(own["params"], group["params"]):
                    if key in state and _is_ours(parameter):
                        held[parameter] = _converted(state.pop(key), parameter)
            return saved | {"state": state, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(hold_back),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(held), True),
        ):
            super().load_state_dict(state_dict)


def _with_stream(saved: Group, own: Group) -> Group:
    version = saved.get("halftile_version", STATE_VERSION)
    if version != STATE_VERSION:
        raise ValueError(
            f"halftile.torch.optim: the state_dict has version {version}, "
            f"but this release reads version {STATE_VERSION}"
        )
    return {key: own[key] for key in ("halftile_version", "seed", "offset")} | saved


def _converted(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    return {
        key: torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if key == "step"
        else value.to_dense().to("cpu", _state_type(parameter), copy=True)
        for key, value in state.items()
        if value is not None
    }


class AdamW(_Stochastic, torch.optim.AdamW):
    """`torch.optim.AdamW` with stochastic rounding, whose random bits come from `seed`."""

    _stock = torch.optim.AdamW

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group, stream: Stream) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float64, device="cpu")
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]:
            if name not in state:
                state[name] = _zeros(parameter)
        step, (beta1, beta2) = int(state["step"]) + 1, group["betas"]
        # fmt: off
        _adamw(
            parameter, gradient, step, stream, group["maximize"], group["lr"],
            group["weight_decay"], beta1, beta2, group["eps"], state["exp_avg"],
            state["exp_avg_sq"], state["max_exp_avg_sq"] if group["amsgrad"] else None,
        )
        # fmt: on
        state["step"].fill_(step)


class SGD(_Stochastic, torch.optim.SGD):
    """`torch.optim.SGD` with stochastic rounding, whose random bits come from `seed`."""

    _stock = torch.optim.SGD

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group, stream: Stream) -> None:
        velocity, step = None, 2  # the steps after the first are all alike
        if group["momentum"] != 0:
            velocity = self.state[parameter].get("momentum_buffer")
            if velocity is None:
                velocity, step = _zeros(parameter), 1
        # fmt: off
        _sgd(
            parameter, gradient, step, stream, group["maximize"], group["lr"],
            group["weight_decay"], group["momentum"], group["dampening"], group["nesterov"],
            velocity,
        )
        # fmt: on
        if step == 1:
            self.state[parameter]["momentum_buffer"] = velocity
