"""The files of a checkpoint, in a folder or on the hub."""

from __future__ import annotations

import json
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from torch import Tensor

HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def _damaged(path: str | None, cause: object) -> ValueError:
    return ValueError(f"from_pretrained: {path} is damaged or cut short: {cause}")


class Files:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name = name
        self.hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
        self.weights_only = options.get("weights_only", True)

    def find(self, file: str) -> str | None:
        from transformers.utils.hub import cached_file

        return cached_file(
            self.name, file, _raise_exceptions_for_missing_entries=False, **self.hub_options
        )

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
        return next(filter(None, found), None) or self.read_json("hf_quant_config.json")

    def _shards(self, variant: str | None) -> list[str]:
        """In the order in which transformers looks."""
        tag = f".{variant}" if variant else ""
        for stem, ending in ("model", "safetensors"), ("pytorch_model", "bin"):
            if self.find(whole := f"{stem}{tag}.{ending}"):
                return [whole]
            if (index := self.read_json(file := f"{stem}.{ending}.index{tag}.json")) is not None:
                if not isinstance(index.get("weight_map"), dict):
                    raise _damaged(self.find(file), "it has no weight_map")
                return sorted(set(index["weight_map"].values()))
        return []

    def tensors(self, variant: str | None) -> dict[str, Tensor]:
        """Mapped, and so not yet read."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file
        from transformers.modeling_utils import load_state_dict

        tensors: dict[str, Tensor] = {}
        for shard in self._shards(variant):
            if (path := self.find(shard)) is None:
                raise ValueError(
                    f"from_pretrained: {self.name} lacks {shard}, which its index names"
                )
            try:
                if shard.endswith(".bin"):
                    tensors |= load_state_dict(path, weights_only=self.weights_only)
                else:
                    tensors |= load_file(path)
            except (SafetensorError, UnpicklingError, RuntimeError, EOFError, OSError) as error:
                raise _damaged(path, error) from None
        return {key: value for key, value in tensors.items() if isinstance(value, Tensor)}
