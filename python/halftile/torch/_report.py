"""Says which of a model's modules run on halftile."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ._direct import is_transposed_linear
from ._dispatch import IN_BATCHES
from ._formulas import find_formula, home_of, may_have_formula
from ._marks import Mark, mark_of
from ._private import attention_implementation, has_stored_state
from ._routes import FLOAT_TYPES, has_kernel, is_plain
from .frozen.weights import FrozenWeight
from .ops import amx
from .quantized.tensor import QuantizedTensor, has_codes

STOCK_KINDS: dict[type, str] = {
    nn.Linear: "linear",
    nn.Conv1d: "convolution",
    nn.Conv2d: "convolution",
    nn.RMSNorm: "norm",
}
NO_KERNEL = (nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
HOLDERS = (nn.ParameterList, nn.ParameterDict, torch.jit.ScriptModule)
# A module that has run several kinds of operator is named for the first.
KINDS = ("encoder layer", "attention", "experts", "convolution", "linear", "norm", "activation")
NAMES_SHOWN = 3


@dataclass(frozen=True)
class Report:
    """By the modules' names: what halftile runs for each, or why it was left to PyTorch."""

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        counts = Counter(self.replaced.values())
        lines = [f"replaced {count}: {kind}" for kind, count in counts.items()]
        by_reason = defaultdict(list)
        for name, reason in self.left.items():
            by_reason[reason].append(name or "the model")
        for reason, names in by_reason.items():
            more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
            lines.append(f"left {', '.join(names[:NAMES_SHOWN])}{more}: {reason}")
        return "\n".join(lines)


def report(model: nn.Module) -> Report:
    """Says which of the model's modules run on halftile, and why the others do not.

    It lists all that hold weights, and attention. A module with a `forward` of its own is known by
    what it has called, so the report says most once the model has run.
    """
    result = Report({}, {})
    marks: dict[str, Mark | None] = {}
    for name, module in model.named_modules():
        # One that was added later runs as its parent does.
        mark = marks[name] = mark_of(module) or marks.get(name.rpartition(".")[0])
        ran = mark.ran if mark and mark is mark_of(module) else set()
        if mark and mark.unit and mark.unit.programs:  # which run for the modules in it too
            ran = set()
        weights = [*module.parameters(recurse=False)]
        kind = _kind(module, ran)
        holds_weights = weights or has_stored_state(module)
        if isinstance(module, nn.Embedding) and has_codes(module.weight):
            kind = "embedding"
        unit = mark.unit if mark and mark is mark_of(module) else None
        if unit and unit.why_eager:
            result.left[name] = f"its own Python runs, as {unit.why_eager}"
            continue
        if unit and unit.fused:
            result.replaced[name] = _frozen_words(mark, weights)
            continue
        if not (holds_weights or kind not in ("", "products") or _is_attention(module)):
            continue
        if reason := _obstacle(module, mark, ran) or (None if kind else _why_not(module, ran)):
            result.left[name] = reason
        else:
            notes = sorted({w.stored.first.kind for w in weights if has_codes(w)})
            if mark and not notes and _shares_with_amx(module, kind, mark):
                notes = ["except where PyTorch's AMX is faster"]
            if mark and mark is mark_of(module) and mark.why_wide:
                notes.append(mark.why_wide)
            result.replaced[name] = ", ".join([kind, *notes])
    return result


def _frozen_words(mark: Any, weights: list[Any]) -> str:
    fused = mark.unit.fused
    codes = [w.store.codes for w in weights if isinstance(w, FrozenWeight)]
    words = [word for word in (*KINDS, "products", "folded") if word in fused][:1]
    words += sorted({each.first.kind for each in codes if each is not None})
    words += [word for word in ("packed", "joined") if word in fused]
    others = sorted(word.removeprefix("with ") for word in fused if word.startswith("with "))
    words += [f"with {' and '.join(others)}"] if others else []
    return ", ".join([*words, mark.why_wide] if mark.why_wide else words)


def _stock_kind(module: nn.Module) -> str:
    if any(map(is_transposed_linear, type(module).__mro__)):
        return "linear"
    return next((kind for stock, kind in STOCK_KINDS.items() if isinstance(module, stock)), "")


def _is_attention(module: nn.Module) -> bool:
    """By its name, which only decides whether it is listed. A wrapper of attention is not."""
    named = [m for m in module.modules() if type(m).__name__.endswith("Attention")]
    return named == [module]


def _was_called(module: nn.Module) -> bool:
    mark = mark_of(module)
    return mark is not None and mark.was_called


def _obstacle(module: nn.Module, mark: Mark | None, ran: set[str]) -> str | None:
    if mark is None:
        return "it is not accelerated"
    if mark.math is None:
        return "it was skipped"
    if isinstance(module, NO_KERNEL):
        return "halftile has no 3-D or transposed convolution"
    if isinstance(module, nn.RMSNorm) and len(module.normalized_shape) > 1:
        return "halftile has no norm over several axes"
    for weight in module.parameters(recurse=False):
        if not weight.is_cpu or weight.dtype not in FLOAT_TYPES:
            return f"its weights are {weight.dtype} on {weight.device}"
        if not (ran or _is_readable(weight)):  # a subclass may have passed plain values on
            form = type(weight).__name__ if weight.layout is torch.strided else weight.layout
            return f"its weights are {form}, and halftile has served none of its calls"
    return None


def _is_readable(weight: Tensor) -> bool:
    return is_lazy(weight) or isinstance(weight, QuantizedTensor | FrozenWeight) or is_plain(weight)


def _shares_with_amx(module: nn.Module, kind: str, mark: Mark) -> bool:
    """Whether PyTorch keeps its large calls. Their type is taken to be that of the weights."""
    return (
        amx.HAS_AMX
        and kind not in ("norm", "activation")
        and any(amx.amx_takes(mark.math, weight) for weight in module.parameters())
    )


def _kind(module: nn.Module, ran: set[str]) -> str:
    """What halftile has run for it, or is sure to run. Empty if that is nothing."""
    implementation = attention_implementation(getattr(module, "config", None))
    if _is_attention(module):
        if IN_BATCHES in ran:
            return IN_BATCHES
        is_promised = implementation == "sdpa" or isinstance(module, nn.MultiheadAttention)
        has_run = "attention" in ran and implementation in (None, "sdpa")
        return "attention" if has_run or (is_promised and not _was_called(module)) else ""
    stock, is_own = _stock_kind(module), "forward" in vars(module)
    is_own = is_own or not home_of(getattr(type(module), "forward", None)).startswith("torch.")
    if stock and (ran or not (_was_called(module) and is_own)):
        return stock
    is_stack = any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    if ran:
        is_experts = is_stack and ran <= {"linear", "products"} and _is_experts(module)
        return "experts" if is_experts else next((k for k in KINDS if k in ran), "products")
    if _was_called(module):
        return ""
    if is_stack and _is_experts(module):
        return "experts"
    if not may_have_formula(module):
        return ""
    weight = next(module.parameters(), torch.ones(8))
    formula = find_formula(module, weight.view(1, 1, -1)) if has_kernel(weight) else None
    return formula.kind if formula else ""


def _is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _why_not(module: nn.Module, ran: set[str]) -> str:
    implementation = attention_implementation(getattr(module, "config", None))
    if _is_attention(module):
        products = "; its products run on halftile" if ran & {"products", "linear"} else ""
        if implementation not in (None, "sdpa"):
            return f"its attention implementation is {implementation!r}{products}"
        if _was_called(module):
            return f"halftile's attention has served none of its calls{products}"
    if not _was_called(module) and (type(module) is nn.Module or isinstance(module, HOLDERS)):
        return "it holds weights for other modules, and is not called"
    if _was_called(module) or type(module).__module__.startswith("torch."):
        return "halftile replaces none of its operators"
    return "it has a forward of its own, and has not run yet"
