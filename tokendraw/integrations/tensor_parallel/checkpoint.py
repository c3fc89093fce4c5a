"""Opens a safetensors checkpoint without reading its tensors."""

import json
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.utils import cached_file


def open_checkpoint(
    checkpoint: str | PathLike[str], model: Any, files: ExitStack
) -> dict[str, Any]:
    """Lazy slices by the model's names, which are not always the stored ones."""
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    prefix, stored = f"{model.base_model_prefix}.", {}
    known = model.state_dict().keys()
    for path in _paths(checkpoint):
        file = files.enter_context(safe_open(path, framework="pt"))
        for key in file.keys():  # noqa: SIM118 (the file is no mapping)
            renamed = key
            for renaming in renamings:
                renamed = renaming.rename_source_key(renamed)[0]
            spellings = (renamed, prefix + renamed, renamed.removeprefix(prefix), key)
            if name := next((name for name in spellings if name in known), None):
                stored[name] = file.get_slice(key)
    return stored


def _paths(checkpoint: str | PathLike[str]) -> list[str]:
    def find(name: str) -> str | None:
        return cached_file(checkpoint, name, _raise_exceptions_for_missing_entries=False)

    if single := find("model.safetensors"):
        return [single]
    if not (index := find("model.safetensors.index.json")):
        raise ValueError(f"{checkpoint} has no safetensors weights")
    names = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()
    return [cached_file(checkpoint, name) for name in sorted(set(names))]
