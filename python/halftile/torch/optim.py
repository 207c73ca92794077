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

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.nn import Parameter

from .._builtin import builtin
from .._stream import Stream
from ._private import leave_unscaling_to_the_scaler, never_traced, sparse_parts
from ._routes import MAX_RANK, are_plain_floats
from ._seeds import draw_seed
from ._shards import is_partial, local, local_gradient, shard_number
from .quantized.tensor import QuantizedTensor, has_codes

__all__ = ["SGD", "AdamW"]

Group: TypeAlias = dict[str, Any]

# Of the state_dict's keys, and of which random bits round which element.
STATE_VERSION = 1

# Once a velocity has more of a parameter's rows than this, a dense step is quicker.
SPARSE_SHARE = 1 / 8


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
    coupled: bool,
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
    indices: Tensor | None,
) -> None:
    """`ht_sgd`. With a sparse tensor's `indices`, `gradient` and `velocity` are those rows."""


def _held(parameter: Tensor) -> Tensor:
    """The memory that a step writes: this rank's shard, or a widened weight's plain values."""
    if type(parameter) in (Tensor, Parameter):  # the usual case, and quick to see
        return parameter
    is_widened = isinstance(parameter, QuantizedTensor) and not has_codes(parameter)
    return parameter.data if is_widened else local(parameter)


def _is_ours(parameter: Tensor) -> bool:
    return are_plain_floats((_held(parameter),)) and not is_partial(parameter)


def _state_type(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype is torch.float32 else torch.bfloat16


def _zeros(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=_state_type(parameter))


class _Stochastic(torch.optim.Optimizer):
    """A group's random stream is saved among its options, as `seed` and `offset`.

    `seed` is the number that was given. Otherwise it is None, and then a tuple that has a seed for
    each parameter that has been rounded.
    """

    _stock: ClassVar[Callable[..., torch.optim.Optimizer]]

    def __init__(self, *args: Any, seed: int | None = None, **kwargs: Any) -> None:
        self._first_seed = None if seed is None else Stream(seed).seed
        super().__init__(*args, **kwargs)
        leave_unscaling_to_the_scaler(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_first_seed": self._first_seed}

    def add_param_group(self, param_group: Group) -> None:
        seed = self._first_seed
        if seed is not None:
            seed = (seed + len(self.param_groups)) % 2**64
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        for key, value in (("halftile_version", STATE_VERSION), ("seed", seed), ("offset", 0)):
            param_group.setdefault(key, value)

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group, stream: Stream) -> int:
        """Gives the number of tensors that it wrote. `gradient` is this process's part."""
        raise NotImplementedError

    @never_traced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have gradients, and returns what `closure` did."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            work = [(group, *_share_out(group)) for group in self.param_groups]
            for number, (group, ours, others) in enumerate(work):
                seeds = _seeds(group, number, ours)
                for place, gradient in ours.items():
                    self._step_one(group["params"][place], gradient, group, seeds[place] or 0)
                if others:
                    stock = type(self)._stock([group | {"params": others, "fused": None}])
                    stock.state = self.state
                    stock.step()
        return loss

    def _step_one(self, parameter: Tensor, gradient: Tensor, group: Group, seed: int) -> None:
        if _held(parameter) is not parameter:
            seed = (seed + (shard_number(parameter) << 48)) % 2**64  # each shard has its own noise
            torch.autograd.graph.increment_version(parameter)  # autograd watches the wrapper
        written = self._update(parameter, gradient, group, Stream(seed, group["offset"]))
        # By the whole size, so that ranks with shards of different sizes save the same offset.
        group["offset"] = (group["offset"] + written * parameter.numel()) % 2**64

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


def _check_options(group: Group) -> None:
    if group.get("differentiable"):
        raise ValueError("halftile.torch.optim: a step that rounds is not differentiable")


def _share_out(group: Group) -> tuple[dict[int, Tensor], list[Tensor]]:
    """Gradients for halftile, by their parameters' places, and parameters for PyTorch."""
    _check_options(group)
    ours, others = {}, []
    for place, parameter in enumerate(group["params"]):
        if (gradient := parameter.grad) is None:
            continue
        if _is_ours(parameter):
            ours[place] = local_gradient(parameter, gradient)
        elif has_codes(parameter):
            raise TypeError(
                "halftile.torch.optim: a quantized weight has a gradient, but "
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
    return ours, others


def _seeds(group: Group, number: int, gradients: dict[int, Tensor]) -> list[int | None]:
    """Each parameter's seed, drawn now if it needs one. float32 is not rounded, and needs none."""
    parameters, given = group["params"], group["seed"]
    if not isinstance(given, tuple | list | None):
        return [Stream(given).seed] * len(parameters)
    seeds = list(given or ())
    seeds += [None] * (len(parameters) - len(seeds))
    unseeded = [
        place
        for place in gradients
        if seeds[place] is None and parameters[place].dtype is not torch.float32
    ]
    for place in unseeded:
        parameter = parameters[place]
        seeds[place] = draw_seed(parameter, _held(parameter), gradients[place], number)
    if unseeded:
        group["seed"] = tuple(seeds)
    return seeds


def _with_stream(saved: Group, own: Group) -> Group:
    version = saved.get("halftile_version", STATE_VERSION)
    if version != STATE_VERSION:
        raise ValueError(
            f"halftile.torch.optim: the state_dict has version {version}, "
            f"but this release reads version {STATE_VERSION}"
        )
    if "halftile_version" not in saved and "decoupled_weight_decay" in saved:
        saved = saved | {"decoupled_weight_decay": True}  # as PyTorch's AdamW reads Adam's state
    return {key: own[key] for key in ("halftile_version", "seed", "offset")} | saved


def _converted(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    return {
        key: torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if key == "step"
        else value.to("cpu", _state_type(parameter), copy=True)
        for key, value in state.items()
        if value is not None
    }


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if tensor.is_sparse else tensor


class AdamW(_Stochastic, torch.optim.AdamW):
    """`torch.optim.AdamW` with stochastic rounding. `seed` fixes its random bits."""

    _stock = torch.optim.AdamW

    def __setstate__(self, state: dict[str, Any]) -> None:
        # PyTorch's turns the option on, and a resumed run would then not repeat.
        chosen = [group.get("decoupled_weight_decay", True) for group in state["param_groups"]]
        super().__setstate__(state)
        for group, decoupled in zip(self.param_groups, chosen):
            group["decoupled_weight_decay"] = decoupled

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group, stream: Stream) -> int:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float64, device="cpu")
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
        for name in names:
            if name not in state:
                state[name] = _zeros(parameter)
        step, (beta1, beta2) = int(state["step"]) + 1, group["betas"]
        # fmt: off
        _adamw(
            _held(parameter), _dense(gradient), step, stream, group["maximize"], group["lr"],
            group["weight_decay"], beta1, beta2, group["eps"], not group["decoupled_weight_decay"],
            local(state["exp_avg"]), local(state["exp_avg_sq"]),
            local(state["max_exp_avg_sq"]) if group["amsgrad"] else None,
        )
        # fmt: on
        state["step"].fill_(step)
        return 1 + len(names)


def _sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device="cpu", is_coalesced=coalesced, check_invariants=False
    )


def _shared_rows(*tensors: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The indices of the rows that any of these sparse tensors has, and each one's values there."""
    indices = torch.cat([sparse_parts(tensor)[0] for tensor in tensors], 1)
    flat = indices.new_zeros(indices.shape[1])
    for size, index in zip(tensors[0].shape, indices):
        flat = flat * size + index
    rows, places = flat.unique(return_inverse=True)
    union, values = indices.new_empty(len(indices), len(rows)).index_copy_(1, places, indices), []
    for tensor in tensors:
        _, given = sparse_parts(tensor)
        own, places = places[: len(given)], places[len(given) :]
        shape = len(rows), *given.shape[1:]
        if tensor.is_coalesced():
            values.append(given.new_zeros(shape).index_copy_(0, own, given))
        else:  # `coalesce` adds repeated rows in another order than a dense step does
            values.append(_sparse(own[None], given, shape, coalesced=False).to_dense())
    return union, values


def _stays_sparse(gradient: Tensor, velocity: Tensor | None, group: Group) -> bool:
    """Whether a step can leave out the rows that have neither a gradient nor a velocity."""
    if not gradient.is_sparse or group["weight_decay"] != 0:
        return False
    return velocity is None or (
        velocity.is_sparse
        and velocity.sparse_dim() == gradient.sparse_dim()
        and sparse_parts(velocity)[1].numel() <= SPARSE_SHARE * velocity.numel()
    )


class SGD(_Stochastic, torch.optim.SGD):
    """`torch.optim.SGD` with stochastic rounding. `seed` fixes its random bits."""

    _stock = torch.optim.SGD

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group, stream: Stream) -> int:
        has_momentum = group["momentum"] != 0
        velocity = self.state[parameter].get("momentum_buffer") if has_momentum else None
        step = 1 if velocity is None else 2  # the steps after the first are all alike
        indices = written = None
        if _stays_sparse(gradient, velocity, group):
            if has_momentum:
                velocity = gradient.to(_state_type(parameter)) if velocity is None else velocity
                indices, (gradient, written) = _shared_rows(gradient, velocity)
                velocity = _sparse(indices, written, parameter.shape, coalesced=True)
            else:
                indices, (gradient,) = _shared_rows(gradient)
        else:
            gradient = _dense(gradient)
            if has_momentum:
                velocity = _zeros(parameter) if velocity is None else _dense(velocity)
                written = local(velocity)
        # fmt: off
        _sgd(
            _held(parameter), gradient, step, stream, group["maximize"], group["lr"],
            group["weight_decay"], group["momentum"], group["dampening"], group["nesterov"],
            written, indices,
        )
        # fmt: on
        if has_momentum:
            self.state[parameter]["momentum_buffer"] = velocity
        return 2 if has_momentum else 1
