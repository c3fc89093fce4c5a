"""`tokendraw.jax.sample`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from tokendraw.interface.limits import DTYPE_NAMES, MAX_LOGPROBS, MAX_VOCAB_SIZE

from .arguments import SETTINGS, by_row, listed, setting
from .pipeline import sample_rows
from .records import Plan, SampleResult
from .seeds import halves

Values: TypeAlias = ArrayLike | Sequence[Any] | None

_MODES = ("raw", "temperature", "processed")


def sample(
    logits: jax.Array | np.ndarray,
    *,
    temperature: Values = None,
    top_k: Values = None,
    top_p: Values = None,
    min_p: Values = None,
    seed: Values = None,
    step: Values = None,
    sample_index: Values = None,
    repetition_penalty: Values = None,
    frequency_penalty: Values = None,
    presence_penalty: Values = None,
    prompt_counts: Values = None,
    output_counts: Values = None,
    logit_bias: Values | Mapping[int, float] = None,
    grammar_mask: Values = None,
    logprobs: Values = None,
    logprob_token_ids: Values = None,
    logprobs_mode: str = "raw",
    max_logprobs: int = 20,
    vocab_size: int | None = None,
) -> SampleResult:
    """Draw one token for each row of `logits` [..., vocabulary]. A pure function.

    Each setting is a scalar or one value a row, with the meaning and the default that it has in
    `SamplingParams`. A traced or device value that is out of range makes its row INVALID.

    Args:
        seed: Integers, or a tuple of their low and high 32 bits, as from `split_seed`.
        step: The count of tokens before the one being drawn. Like `seed`, it may be left out only
            under a plain `temperature=0`.
        prompt_counts: [rows, vocabulary]: how often, or whether, each token is in the prompt.
        output_counts: How often each token is in the output.
        logit_bias: [rows, vocabulary], in which -inf is a ban; or one mapping for all rows.
        grammar_mask: int32 [rows, ceil(vocabulary / 32)], as in `Batch`.
        logprobs: How many of the likeliest tokens to list. -1 reports nothing for its row.
        logprob_token_ids: [rows, n]: further tokens to report.
        logprobs_mode: "raw", "temperature" or "processed". Static under `jit`, as are the next two.
        max_logprobs: The width of the lists of likeliest tokens.
        vocab_size: Columns at or past it are padding. By default there is none.

    Raises:
        ValueError: A host value is out of range, or a shape or a dtype is wrong.
    """
    _check_logits(logits)
    rows, columns = logits.shape[:-1], logits.shape[-1]
    vocab_size = columns if vocab_size is None else vocab_size
    vocab_size = _check_size("vocab_size", vocab_size, 1, min(columns, MAX_VOCAB_SIZE))
    max_logprobs = _check_size("max_logprobs", max_logprobs, 0, MAX_LOGPROBS)
    if logprobs_mode not in _MODES:
        raise ValueError(f"logprobs_mode={logprobs_mode!r} is not valid; give one of {_MODES}")

    settings = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "step": step,
        "sample_index": sample_index,
        "repetition_penalty": repetition_penalty,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
    }
    lists = {
        "prompt_counts": (prompt_counts, vocab_size),
        "output_counts": (output_counts, vocab_size),
        "logit_bias": (logit_bias, vocab_size),
        "grammar_mask": (grammar_mask, -(-vocab_size // 32)),
        "logprob_token_ids": (logprob_token_ids, 0),
    }
    if logprobs is not None or logprob_token_ids is not None:
        settings["logprobs"] = 0 if logprobs is None else logprobs
    given = {name: setting(name, value, rows) for name, value in settings.items()}
    for name, (value, least_width) in lists.items():
        # An empty list is left out, as under `shard_map` it can crash XLA's compiler.
        if value is not None and (value := listed(name, value, rows, least_width)).shape[-1]:
            given[name] = value

    if (seed is None or step is None) and not _is_all(given["temperature"], 0):
        raise ValueError(
            "a draw needs a seed and a step, as a pure function has no generator; "
            "pass seed=<any integer> and step=<the count of tokens before this one>"
        )
    low, high = halves(0 if seed is None else seed, len(rows))
    given |= {"seed_low": by_row("seed", low, rows), "seed_high": by_row("seed", high, rows)}
    _check_together(given, max_logprobs)

    # Called directly, it must not compile again when top-k is turned on.
    with_top_k = top_k is not None or not isinstance(logits, jax.core.Tracer)
    # Asking waits for a GPU, and among so many rows one nearly always needs that round.
    count = math.prod(rows)
    unasked = isinstance(count, int) and count > 32 and (with_top_k or top_p is not None)
    plan = Plan(vocab_size, with_top_k, unasked, logprobs_mode, max_logprobs)
    return sample_rows(logits, given, plan)


def _check_logits(logits: Any) -> None:
    if not isinstance(logits, jax.Array | np.ndarray):
        raise ValueError(f"logits must be a JAX array, not {type(logits).__name__}")
    if logits.dtype.name not in DTYPE_NAMES:
        raise ValueError(f"logits have dtype {logits.dtype}; give one of {DTYPE_NAMES}")
    if not logits.ndim or not logits.shape[-1]:
        raise ValueError(f"logits have shape {list(logits.shape)}, not [..., vocabulary]")


def _check_size(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise ValueError(f"{name}={value!r} is not valid; give a static integer from {low} to {high}")


def _is_all(values: Any, value: float) -> bool:
    """As far as the host can see."""
    return isinstance(values, np.ndarray) and bool((values == value).all())


def _check_together(given: Mapping[str, Any], max_logprobs: int) -> None:
    for name, counts in {
        "repetition_penalty": ("prompt_counts", "output_counts"),
        "frequency_penalty": ("output_counts",),
        "presence_penalty": ("output_counts",),
    }.items():
        if given.keys().isdisjoint(counts) and not _is_all(given[name], SETTINGS[name].default):
            raise ValueError(f"{name} needs {' or '.join(counts)}")
    wanted = given.get("logprobs")
    if isinstance(wanted, np.ndarray) and (wanted > max_logprobs).any():
        raise ValueError(f"logprobs={wanted.max()} is more than max_logprobs={max_logprobs}")
