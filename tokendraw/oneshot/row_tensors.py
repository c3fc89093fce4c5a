"""Turns a setting, as a scalar, a list or a tensor, into a tensor with one value a row."""

from collections.abc import Iterator, Sequence, ValuesView
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import OPTIONAL_SETTINGS
from ..interface.checks import listed
from ..interface.limits import MAX_COUNTER
from ..interface.memory import values_of
from ..interface.params import check_setting, seed_words
from ..requests.seeds import fresh_seed_words

_DTYPES = {
    **OPTIONAL_SETTINGS,
    "step": torch.int64,
    "seed": torch.int64,
    "forced_tokens": torch.int64,
}


def batch_fields(settings: dict[str, Any], rows: int, device: torch.device) -> dict[str, Any]:
    """The fields of a `Batch` for the settings that are given. The seed always has one."""
    return {
        "steps" if name == "step" else name: column(name, value, rows, device)
        for name, value in settings.items()
        if value is not None or name == "seed"
    }


def host_values(name: str, value: Any, rows: int) -> Any:
    """A plain number or list, checked, as it is stored. None for all that needs `column`."""
    if value is None or type(value) in (int, float):
        return _stored(name, check_setting(name, value))
    if type(value) in (list, tuple, range):
        checked = _checked(name, value, rows)
        if name != "seed" or None not in checked:
            return [_stored(name, each) for each in checked]
    return None


def _stored(name: str, value: Any) -> Any:
    return (value + 2**63) % 2**64 - 2**63 if name == "seed" else _narrow(name, value)


def column(name: str, value: Any, rows: int, device: torch.device) -> Tensor:
    """Host values are checked here. Those already on the device are left to the sampler."""
    if isinstance(value, Tensor) and (value.is_cpu or value.device == device):
        value = values_of(name, value)
    if isinstance(value, Tensor) and value.device == device:
        if value.ndim == 0 and value.is_floating_point() and not _DTYPES[name].is_floating_point:
            return column(name, value.item(), rows, device)  # only the host can refuse a fraction
        return _from_device(name, value, rows)
    if isinstance(value, Tensor) and value.device.type != "cpu":
        raise ValueError(f"{name} is on {value.device}, but logits are on {device}")
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    if isinstance(value, Iterator | ValuesView):
        value = listed(name, value, "values")
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return _from_list(name, value, rows, device)
    value = check_setting(name, value)
    if torch.compiler.is_compiling() and _DTYPES[name].is_floating_point:
        # `full` would make the value a constant, and each new one would compile again.
        return torch.ones(rows, dtype=_DTYPES[name], device=device) * value
    if name != "seed":
        return torch.full((rows,), _narrow(name, value), dtype=_DTYPES[name], device=device)
    if value is None:
        return fresh_seed_words(rows, device)
    words = [torch.full((rows,), w, dtype=torch.int32, device=device) for w in seed_words(value)]
    return torch.stack(words, 1)


def _narrow(name: str, value: Any) -> Any:
    return min(value or 0, MAX_COUNTER) if name == "top_k" else value


def _checked(name: str, values: Sequence[Any], rows: int) -> list[Any]:
    if len(values) != rows:
        raise ValueError(f"{name} has {len(values)} values, but logits have {rows} rows")
    return [check_setting(name, value, f"{name}[{row}]") for row, value in enumerate(values)]


def _from_list(name: str, values: Sequence[Any], rows: int, device: torch.device) -> Tensor:
    checked = _checked(name, values, rows)
    if name != "seed":
        narrowed = [_narrow(name, value) for value in checked]
        return torch.tensor(narrowed, dtype=_DTYPES[name], device=device)
    words = [seed_words(seed or 0) for seed in checked]
    seeds = torch.tensor(words, dtype=torch.int32, device=device).view(rows, 2)
    if all(seed is not None for seed in checked):
        return seeds
    unseeded = torch.tensor([[seed is None] for seed in checked], device=device)
    return torch.where(unseeded, fresh_seed_words(rows, device), seeds)


def _from_device(name: str, values: Tensor, rows: int) -> Tensor:
    if values.ndim != 0 and values.shape != (rows,):
        raise ValueError(f"{name} has shape {list(values.shape)}; it must be [] or [{rows}]")
    dtype = _DTYPES[name]
    fractions_lost = values.dtype.is_floating_point and not dtype.is_floating_point
    if fractions_lost or values.dtype.is_complex or values.dtype == torch.bool:
        raise ValueError(f"{name} has dtype {values.dtype}; give one such as {dtype}")
    # Narrowing must not wrap a bad value into the valid range.
    if name == "top_k":
        values = values.long().clamp(-2, MAX_COUNTER)
    elif name == "sample_index":
        values = values.long().clamp(min=-1)
        values = values.masked_fill(values > MAX_COUNTER, -1)
    return values.detach().to(dtype).expand(rows).contiguous()
