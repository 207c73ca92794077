"""The one form that all packed weights of a compressed-tensors checkpoint have, and its config.

The format allows several, but transformers reads every layer by the first when it dequantizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..quantized.groups import FP4, GROUP_STEP, Groups

# For each of halftile's formats: compressed-tensors' name for it, and the type and bits of a code.
FORMATS = {
    "int8": ("pack-quantized", "int", 8),
    "int4": ("pack-quantized", "int", 4),
    "mxfp4": ("mxfp4-pack-quantized", "float", 4),
    "nvfp4": ("nvfp4-pack-quantized", "float", 4),
}
SCALE_TYPES = {"mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}
FEWEST_COLUMNS = 5  # in fewer, the shapes of int4 and int8 are the same


@dataclass(frozen=True)
class PackedForm:
    format: str
    group: int | None  # None for whole rows
    has_zero: bool

    def __str__(self) -> str:
        groups = "whole rows" if self.group is None else f"groups of {self.group}"
        return f"{self.format} in {groups}{' with zero points' * self.has_zero}"

    def group_of(self, w: Groups) -> int:
        return self.group or w.columns

    def can_hold(self, w: Groups) -> bool:
        """Exactly, if need be with each scale repeated over smaller groups. None may be short."""
        group = self.group_of(w)
        return (
            (w.format, w.zero is not None) == (self.format, self.has_zero)
            and w.columns >= FEWEST_COLUMNS
            and w.columns % group == 0
            and (w.group % group == 0 or w.group >= w.columns)
        )

    def bits(self, w: Groups) -> float:
        """For each weight."""
        scale_bits = 8 * w.scale.itemsize + 4 * self.has_zero
        return FORMATS[self.format][2] + scale_bits / self.group_of(w)

    def config(self, ignore: list[str]) -> dict[str, Any]:
        name, kind, bits = FORMATS[self.format]
        strategy = "channel" if self.group is None else "group"
        weights = {
            "type": kind,
            "num_bits": bits,
            "strategy": "tensor_group" if self.format == "nvfp4" else strategy,
            "group_size": self.group,
            "symmetric": not self.has_zero,
            "dynamic": False,
        }
        if self.format in FP4:
            weights["scale_dtype"] = SCALE_TYPES[self.format]
        group = {"targets": ["Linear"], "weights": weights, "format": name}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": name,
            "config_groups": {"group_0": group},
            "ignore": ignore,
        }


def forms_of(w: Groups) -> list[PackedForm]:
    """Those that can hold it."""
    steps = range(GROUP_STEP, w.group + 1, GROUP_STEP)
    groups: list[int | None] = [w.group] if w.format in FP4 else [None, *steps]
    forms = (PackedForm(w.format, group, w.zero is not None) for group in groups)
    return [form for form in forms if form.can_hold(w)]


def _read_group(group: dict[str, Any], name: str | None) -> PackedForm:
    weights = group["weights"]
    found = group.get("format") or name, weights.get("type"), weights.get("num_bits")
    format = next((format for format, own in FORMATS.items() if own == found), None)
    if format is None:
        raise ValueError(
            "the weights are {1}{2} in the format {0!r}, which halftile does not open".format(
                *found
            )
        )
    strategy, size = weights.get("strategy"), weights.get("group_size")
    if strategy not in ("channel", "group", "tensor_group"):
        raise ValueError(f"halftile does not apply the strategy {strategy!r} to {format}")
    size = None if strategy == "channel" else size
    return PackedForm(format, size, not weights.get("symmetric", True))


def read_form(groups: list[dict[str, Any]], name: str | None) -> PackedForm:
    """From a config's groups, and the format that it names. Raises a ValueError."""
    forms = {_read_group(group, name) for group in groups}
    if len(forms) > 1:
        names = " and ".join(sorted(map(str, forms)))
        raise ValueError(f"the checkpoint mixes {names}, but halftile opens one form at a time")
    return forms.pop()
