"""Checks `sample`'s arguments: shapes and host values at the call, and the rest on the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tokendraw import SamplingParams
from tokendraw.interface.limits import (
    FLOAT32_MAX,
    MAX_COUNTER,
    MAX_LOGPROBS,
    MAX_PENALTY,
    MAX_VOCAB_SIZE,
)

from .floats import key_of

Shape = tuple[int, ...]


class Setting(NamedTuple):
    dtype: type
    default: float
    low: float
    high: float


SETTINGS = {
    "temperature": Setting(np.float32, 1, 0, FLOAT32_MAX),
    "top_k": Setting(np.int32, 0, -1, MAX_COUNTER),
    "top_p": Setting(np.float32, 1, 0, 1),
    "min_p": Setting(np.float32, 0, 0, 1),
    "step": Setting(np.int32, 0, 0, MAX_COUNTER),
    "sample_index": Setting(np.int32, 0, 0, MAX_COUNTER),
    "repetition_penalty": Setting(np.float32, 1, 1 / MAX_PENALTY, MAX_PENALTY),
    "frequency_penalty": Setting(np.float32, 0, -MAX_PENALTY, MAX_PENALTY),
    "presence_penalty": Setting(np.float32, 0, -MAX_PENALTY, MAX_PENALTY),
    "logprobs": Setting(np.int32, -1, -1, MAX_LOGPROBS),
}
# The arrays that have an axis after the rows, and the dtypes that they may have.
_LISTS = {
    "logit_bias": ("real floating", "integral"),
    "output_counts": ("real floating", "integral", "bool"),
    "prompt_counts": ("real floating", "integral", "bool"),
    "grammar_mask": (np.dtype(np.int32), np.dtype(np.uint32)),
    "logprob_token_ids": ("integral",),
}


def on_device(value: Any) -> bool:
    """Or traced: whether any of it is out of the host's sight."""
    return any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))


def setting(name: str, value: Any, rows: Shape) -> Any:
    """An array from a scalar or a value a row. One on the host is checked, and has its dtype."""
    dtype = SETTINGS[name].dtype
    if on_device(value):
        value = jnp.asarray(value)
        kinds = ("integral",) if dtype is np.int32 else ("real floating", "integral")
        _check_dtype(name, value, kinds)
    elif isinstance(value, np.ndarray) and value.dtype == dtype and value.size:
        for extreme in (value.min(), value.max()):  # a NaN is both
            _checked(name, extreme)
    else:
        items = np.asarray(value, object)
        plain = [_checked(name, item) for item in items.flat]
        value = np.array(plain, dtype).reshape(items.shape)
    return by_row(name, value, rows)


def _checked(name: str, value: Any) -> float:
    """`SamplingParams` has the rules, and the words for a value that breaks one."""
    if value is None or (name == "logprobs" and value == -1):
        return SETTINGS[name].default
    field = "sample_index" if name == "step" else name  # they have one range
    try:
        return min(getattr(SamplingParams(**{field: value}), field), SETTINGS[name].high)
    except ValueError as error:
        raise ValueError(str(error).replace(field, name, 1)) from None


def by_row(name: str, value: Any, rows: Shape) -> Any:
    """A host value is spread over the rows, so that a scalar and a list share one program."""
    if not _spreads(value.shape, rows):
        raise ValueError(
            f"{name} has shape {list(value.shape)}; give a scalar, or one value a row: {list(rows)}"
        )
    known = all(isinstance(size, int) for size in rows)  # an export may leave them open
    return np.broadcast_to(value, rows) if known and isinstance(value, np.ndarray) else value


def listed(name: str, value: Any, rows: Shape, least_width: int) -> Any:
    """An array with a list for each row, or one list for them all."""
    if name == "logit_bias" and isinstance(value, Mapping):
        biases = SamplingParams(logit_bias=value).logit_bias or {}
        if (highest := max(biases, default=0)) >= least_width:
            raise ValueError(f"logit_bias has the id {highest}, past vocab_size={least_width}")
        value = np.zeros(least_width, np.float32)
        value[list(biases)] = list(biases.values())
    try:
        value = jnp.asarray(value) if on_device(value) else np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; pad them to one") from None
    if value.size:
        _check_dtype(name, value, _LISTS[name])
    if name == "logprob_token_ids" and value.dtype.itemsize == 8:
        value = value.astype(np.int64).clip(-1, MAX_VOCAB_SIZE)  # or one might wrap into range
    if not value.ndim or value.shape[-1] < least_width or not _spreads(value.shape[:-1], rows):
        raise ValueError(
            f"{name} has shape {list(value.shape)}; "
            f"give {list(rows)} rows, or one for all, of {least_width or 'any'} columns or more"
        )
    return value


def _spreads(shape: Shape, rows: Shape) -> bool:
    """Only over whole axes: NumPy's rule would lay a value a request along its positions."""
    pairs = zip(shape, rows, strict=True)
    return not shape or (len(shape) == len(rows) and all(size in (1, due) for size, due in pairs))


def _check_dtype(name: str, value: Any, kinds: tuple) -> None:
    if value.dtype.kind in "OSU" or not jnp.isdtype(value.dtype, kinds):
        raise ValueError(f"{name} has dtype {value.dtype}; give {' or '.join(map(str, kinds))}")


def conform(
    given: Mapping[str, Array], shape: Shape, max_logprobs: int
) -> tuple[dict[str, Array], Array]:
    """Each argument with the logits' rows and its own dtype; and which rows' settings are valid."""
    rows, columns = shape[:-1], shape[-1]
    conformed, valid = {}, jnp.ones(rows, bool)
    for name, value in given.items():
        if name in SETTINGS:
            value, within = _bounded(name, value, max_logprobs)
            valid &= within
        elif name == "grammar_mask":
            value = _resized(value.astype(jnp.int32), -(-columns // 32))
        elif name == "logprob_token_ids":
            value = value.astype(jnp.int32)
        elif name in _LISTS:
            value = _resized(value.astype(jnp.float32) if name == "logit_bias" else value, columns)
        conformed[name] = jnp.broadcast_to(value, rows + value.shape[-1:] * (name in _LISTS))
    return conformed, valid


def _bounded(name: str, value: Array, max_logprobs: int) -> tuple[Array, Array]:
    dtype, _, low, high = SETTINGS[name]
    if dtype is np.float32:
        key = key_of(value)
        return value.astype(dtype), (key >= key_of(low)) & (key <= key_of(high))
    limits = jnp.iinfo(value.dtype)
    high = min(max_logprobs if name == "logprobs" else int(high), limits.max)
    within = (value >= max(int(low), limits.min)) & ((value <= high) | (name == "top_k"))
    return jnp.minimum(value, high).astype(dtype), within


def _resized(value: Array, width: int) -> Array:
    """What this adds or drops lies past `vocab_size`."""
    value = value[..., :width]
    return jnp.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, width - value.shape[-1])])
