"""One request's settings."""

# ruff: noqa: RUF009  (`_setting` returns a field, not a shared default)

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from . import checks
from .checks import Check, integer, real, token_ids
from .limits import (
    FLOAT32_MAX,
    MAX_COUNTER,
    MAX_LOGPROBS,
    MAX_MATCH,
    MAX_PENALTY,
    MAX_SEQUENCE,
    MAX_VOCAB_SIZE,
)

if TYPE_CHECKING:
    from torch import Tensor

_SHARE = real(0, 1)
_COUNT = integer(0, MAX_COUNTER)
_PENALTY = real(-MAX_PENALTY, MAX_PENALTY)
_MARKER = token_ids(most=MAX_SEQUENCE)


def _setting(default: Any, check: Check, feature: str | None = None) -> Any:
    """A field with its rule, and the feature that any value but the default needs."""
    return field(default=default, metadata={"check": check, "feature": feature})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request draws its tokens. None means the default; a bad value raises `ValueError`.

    Attributes:
        temperature: 0 is greedy.
        top_k: Keep the k likeliest tokens. 0 and -1 mean off.
        top_p: Keep the likeliest tokens until their mass reaches this share.
        min_p: Keep the tokens at least this many times as likely as the first.
        seed: From -2**63 to 2**64 - 1. With None, one is drawn from torch's generator.
        sample_index: Tells apart several samples of one seed.
        repetition_penalty: Shrinks the logits of tokens in the prompt or the output.
        frequency_penalty: Subtracted for each time that a token is in the output.
        presence_penalty: Subtracted if a token is in the output.
        penalty_window: Those three see only this many of the latest tokens. 0 means all.
        logit_bias: Added to the logits, by token id.
        allowed_token_ids: Every other token is banned.
        banned_token_ids: Never drawn.
        banned_sequences: A sequence's last token is banned where the history ends with the rest.
        no_repeat_ngram_size: Bans the tokens that would repeat an n-gram of the history.
        min_tokens: `stop_token_ids` are banned until the output has this many tokens.
        thinking_budget: Once this many tokens follow `thinking_start_ids`, `thinking_end_ids`
            are forced.
        top_n_sigma: Keep the logits within this many standard deviations of the highest.
        typical_p: Keep this share of the mass, of the tokens nearest to the expected surprise.
        epsilon_cutoff: Drop the tokens less likely than this.
        eta_cutoff: The same, with a threshold that falls as the entropy rises.
        xtc_probability: How often to drop all but the last token that reaches `xtc_threshold`.
        dry_multiplier: A token that would extend a repeat of n >= `dry_allowed_length` tokens
            loses `dry_multiplier * dry_base ** (n - dry_allowed_length)`.
        dry_window: DRY sees only this many of the latest tokens. 0 means all.
        dry_breaker_ids: Tokens that end a repeat, and that DRY never penalises.
        logprobs: Report the drawn token's logprob and rank, and this many of the likeliest.
        logprob_token_ids: Report the logprobs of these tokens too.
        watermark: False opts out of the config's watermark, and True insists on one.
        logits_processor: Maps `(input_ids [1, n], logits [1, vocab])` to new logits.
    """

    temperature: float = _setting(1.0, real(0, FLOAT32_MAX))
    top_k: int | None = _setting(None, integer(-1, 2**63 - 1))
    top_p: float = _setting(1.0, _SHARE)
    min_p: float = _setting(0.0, _SHARE)
    seed: int | None = _setting(None, integer(-(2**63), 2**64 - 1))
    sample_index: int = _setting(0, _COUNT)

    repetition_penalty: float = _setting(1.0, real(1 / MAX_PENALTY, MAX_PENALTY), "penalties")
    frequency_penalty: float = _setting(0.0, _PENALTY, "penalties")
    presence_penalty: float = _setting(0.0, _PENALTY, "penalties")
    penalty_window: int = _setting(0, _COUNT)
    logit_bias: Mapping[int, float] | None = _setting(None, checks.biases, "bias")

    allowed_token_ids: Collection[int] | None = _setting(None, token_ids(1), "constraints")
    banned_token_ids: Collection[int] = _setting((), token_ids(), "constraints")
    banned_sequences: Collection[Sequence[int]] = _setting((), checks.sequences, "constraints")
    no_repeat_ngram_size: int = _setting(0, integer(0, MAX_MATCH), "constraints")
    min_tokens: int = _setting(0, _COUNT, "constraints")
    stop_token_ids: Collection[int] = _setting((), token_ids())
    thinking_budget: int | None = _setting(None, _COUNT, "constraints")
    thinking_start_ids: Sequence[int] = _setting((), _MARKER)
    thinking_end_ids: Sequence[int] = _setting((), _MARKER)

    top_n_sigma: float = _setting(0.0, real(0, FLOAT32_MAX), "filters")
    typical_p: float = _setting(1.0, _SHARE, "filters")
    epsilon_cutoff: float = _setting(0.0, _SHARE, "filters")
    eta_cutoff: float = _setting(0.0, _SHARE, "filters")
    xtc_probability: float = _setting(0.0, _SHARE, "filters")
    xtc_threshold: float = _setting(0.1, _SHARE)
    dry_multiplier: float = _setting(0.0, real(0, MAX_PENALTY), "dry")
    dry_base: float = _setting(1.75, real(1, 1e4))
    dry_allowed_length: int = _setting(2, integer(1, MAX_MATCH))
    dry_window: int = _setting(0, _COUNT)
    dry_breaker_ids: Collection[int] = _setting((), token_ids())

    logprobs: int | None = _setting(None, integer(0, MAX_LOGPROBS), "logprobs")
    logprob_token_ids: Sequence[int] = _setting((), token_ids(most=MAX_LOGPROBS), "logprobs")
    watermark: bool | None = _setting(None, checks.flag)
    logits_processor: Callable[[Tensor, Tensor], Tensor] | None = _setting(
        None, checks.function, "processors"
    )

    def __post_init__(self) -> None:
        values = vars(self)
        for name, default in DEFAULTS.items():
            if values[name] is not default:
                values[name] = check_setting(name, values[name])
        if not self.logit_bias:
            values["logit_bias"] = None
        if self.min_tokens and not self.stop_token_ids:
            raise ValueError("min_tokens needs stop_token_ids, the tokens that it holds back")
        if self.thinking_budget is not None and not (
            self.thinking_start_ids and self.thinking_end_ids
        ):
            raise ValueError("thinking_budget needs thinking_start_ids and thinking_end_ids")

    def features(self) -> dict[str, str]:
        """Each optional feature that these settings need, with a setting that needs it."""
        values = vars(self)
        needed = {feature: name for name, feature, off in _FEATURES if values[name] != off}
        return needed | {"watermark": "watermark"} if self.watermark else needed


_FIELDS = fields(SamplingParams)
DEFAULTS: dict[str, Any] = {f.name: f.default for f in _FIELDS}
_CHECKS: dict[str, Check] = {f.name: f.metadata["check"] for f in _FIELDS}
_CHECKS |= {"step": _COUNT, "forced_tokens": integer(-1, MAX_VOCAB_SIZE - 1)}
_FEATURES = [(f.name, f.metadata["feature"], f.default) for f in _FIELDS if f.metadata["feature"]]


def check_setting(name: str, value: Any, label: str | None = None) -> Any:
    """Return a setting in plain form, or raise `ValueError` with its value and range."""
    if value is None and name in DEFAULTS:
        return DEFAULTS[name]
    return _CHECKS[name](label or name, value)


def seed_words(seed: int) -> tuple[int, int]:
    """The low and high halves of a seed modulo 2**64, each as a signed 32-bit integer."""
    low, high = seed % 2**32, seed // 2**32
    return (low + 2**31) % 2**32 - 2**31, (high + 2**31) % 2**32 - 2**31
