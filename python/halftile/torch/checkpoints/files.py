"""The files of a checkpoint, in a folder or on the hub."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from torch import Tensor

from .._private import find_file

HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


MODELOPT_FILE = "hf_quant_config.json"


def _tag(variant: str | None) -> str:
    return f".{variant}" if variant else ""


def safetensors_names(variant: str | None) -> list[str]:
    """Of the whole file, and of the index of shards."""
    return [f"model{_tag(variant)}.safetensors", f"model.safetensors.index{_tag(variant)}.json"]


def spare_scales_name(variant: str | None) -> str:
    """It is in safetensors' format, but some servers take every such file for weights."""
    return f"model{_tag(variant)}.halftile_scales"


def _damaged(path: str | None, cause: object) -> ValueError:
    return ValueError(f"from_pretrained: {path} is damaged or cut short: {cause}")


class Files:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name = name
        self.hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
        self.weights_only = options.get("weights_only", True)
        self.use_safetensors = options.get("use_safetensors")
        self.variant = options.get("variant")

    def find(self, file: str) -> str | None:
        return find_file(self.name, file, **self.hub_options)

    def read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            content = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise _damaged(path, error) from None
        if not isinstance(content, dict):
            raise _damaged(path, "it holds no JSON object")
        return content

    def quantization_config(self) -> Any:
        config = self.read_json("config.json") or {}
        places = config, config.get("text_config") or {}
        found = (
            place.get(key)
            for place in places
            for key in ("quantization_config", "compression_config")
        )
        return next(filter(None, found), None) or self.read_json(MODELOPT_FILE)

    def base_name(self) -> str | None:
        """Of the model that the PEFT adapter in these files changes. None if they have none."""
        if (adapter := self.read_json("adapter_config.json")) is None:
            return None
        has_base = Path(self.name).is_dir() and self.find("config.json")  # transformers' rule
        name = self.name if has_base else adapter.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise _damaged(self.find("adapter_config.json"), "it names no base model")
        return name

    def candidates(self) -> list[str]:
        """The files that may hold or list the tensors, in the order in which transformers looks."""
        if named := (self.read_json("config.json") or {}).get("transformers_weights"):
            return [named]
        tag, safe = _tag(self.variant), safetensors_names(self.variant)
        pickled = [f"pytorch_model{tag}.bin", f"pytorch_model.bin.index{tag}.json"]
        return {None: safe + pickled, True: safe, False: pickled}[self.use_safetensors]

    @cached_property
    def chosen(self) -> str | None:
        """The first of the candidates that is there."""
        return next(filter(self.find, self.candidates()), None)

    @property
    def is_pickled(self) -> bool:
        return ".bin" in Path(self.chosen or "").suffixes

    def _shards(self) -> list[str]:
        if self.chosen is None:
            return []
        if not self.chosen.endswith(".json"):
            return [self.chosen]
        places = (self.read_json(self.chosen) or {}).get("weight_map")
        if not isinstance(places, dict):
            raise _damaged(self.find(self.chosen), "it has no weight_map")
        return sorted(set(places.values()))

    def _read_tensors(self, path: str) -> dict[str, Tensor]:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
        from transformers.modeling_utils import load_state_dict

        try:
            if path.endswith(".bin"):
                return load_state_dict(path, weights_only=self.weights_only)
            return load_file(path)
        except (SafetensorError, UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise _damaged(path, error) from None

    def tensors(self) -> dict[str, Tensor]:
        """Mapped, and so not yet read."""
        tensors: dict[str, Tensor] = {}
        for shard in self._shards():
            if (path := self.find(shard)) is None:
                raise ValueError(
                    f"from_pretrained: {self.name} lacks {shard}, which its index names"
                )
            tensors |= self._read_tensors(path)
        return {key: value for key, value in tensors.items() if isinstance(value, Tensor)}

    def spare_scales(self) -> dict[str, Tensor]:
        path = self.find(spare_scales_name(self.variant))
        return {} if path is None else self._read_tensors(path)
