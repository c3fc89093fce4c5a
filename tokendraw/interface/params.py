"""One request's settings. The fields of `SamplingParams` are the one place that defines each."""

# ruff: noqa: RUF009  (`_setting` returns a field, not a shared default)

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import TYPE_CHECKING, Any

from . import checks
from .checks import Rule, Setting, integer, real, token_ids
from .dialects import read_request
from .limits import (
    FLOAT32_MAX,
    MAX_BREAKER_SEQUENCES,
    MAX_CLOSING,
    MAX_COUNTER,
    MAX_LOGPROBS,
    MAX_MATCH,
    MAX_PENALTY,
    MAX_SEQUENCE,
    MAX_SPARED,
    MAX_VOCAB_SIZE,
)

if TYPE_CHECKING:
    from torch import Tensor

_SHARE = real(0, 1)
_COUNT = integer(0, MAX_COUNTER)
_PENALTY = real(-MAX_PENALTY, MAX_PENALTY)
_MARKER = token_ids(most=MAX_SEQUENCE)


def _setting(default: Any, rule: Rule, feature: str | None = None, **more: Any) -> Any:
    return field(default=default, metadata={"setting": Setting(default, rule, feature, **more)})


def _count_long(sequences: Collection[Sequence[int]]) -> int:
    return sum(len(ids) > 1 for ids in sequences)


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
        logit_bias: Added to the logits, by token id or its digits. -inf and False are bans.
        allowed_token_ids: Every other token is banned.
        banned_token_ids: Never drawn.
        banned_sequences: A sequence's last token is banned where the history ends with the rest.
        no_repeat_ngram_size: Bans the tokens that would repeat an n-gram of the history.
        min_tokens: `stop_token_ids` are banned until the output has this many tokens.
        thinking_budget: Once this many tokens follow `thinking_start_ids`, `thinking_end_ids`
            are forced.
        thinking_message_ids: Forced ahead of them, when the budget is spent.
        top_n_sigma: Keep the logits within this many standard deviations of the highest.
        typical_p: Keep this share of the mass, of the tokens nearest to the expected surprise.
        epsilon_cutoff: Drop the tokens less likely than this.
        eta_cutoff: The same, with a threshold that falls as the entropy rises.
        xtc_probability: How often to drop all but the last token that reaches `xtc_threshold`.
        xtc_spared_ids: XTC drops nothing at a step where it would drop one of these.
        dry_multiplier: A token that would extend a repeat of n >= `dry_allowed_length` tokens
            loses `dry_multiplier * dry_base ** (n - dry_allowed_length)`.
        dry_window: DRY sees only this many of the latest tokens. 0 means all.
        dry_breaker_ids: Tokens that end a repeat, and that DRY never penalises.
        dry_breaker_sequences: Runs of tokens that end a repeat.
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

    repetition_penalty: float = _setting(
        1.0, real(1 / MAX_PENALTY, MAX_PENALTY), "penalties", column="REPETITION"
    )
    frequency_penalty: float = _setting(0.0, _PENALTY, "penalties", column="FREQUENCY")
    presence_penalty: float = _setting(0.0, _PENALTY, "penalties", column="PRESENCE")
    penalty_window: int = _setting(0, _COUNT, column="PENALTY_WINDOW")
    logit_bias: Mapping[int, float] | None = _setting(None, checks.biases, "bias")

    allowed_token_ids: Collection[int] | None = _setting(None, token_ids(1), "constraints")
    banned_token_ids: Collection[int] = _setting((), token_ids(), "constraints")
    banned_sequences: Collection[Sequence[int]] = _setting(
        (), checks.sequences(), "constraints", size=_count_long
    )
    no_repeat_ngram_size: int = _setting(
        0, integer(0, MAX_MATCH), "constraints", column="NGRAM_SIZE"
    )
    min_tokens: int = _setting(
        0, _COUNT, "constraints", needs=("stop_token_ids",), column="MIN_TOKENS"
    )
    stop_token_ids: Collection[int] = _setting((), token_ids())
    thinking_budget: int | None = _setting(
        None, _COUNT, "constraints", needs=("thinking_start_ids", "thinking_end_ids")
    )
    thinking_start_ids: Sequence[int] = _setting((), _MARKER)
    thinking_end_ids: Sequence[int] = _setting((), _MARKER)
    thinking_message_ids: Sequence[int] = _setting(
        (), token_ids(most=MAX_CLOSING - MAX_SEQUENCE), "thinking_message", extends="constraints"
    )

    top_n_sigma: float = _setting(0.0, real(0, FLOAT32_MAX), "filters", column="TOP_N_SIGMA")
    typical_p: float = _setting(1.0, _SHARE, "filters", column="TYPICAL_P")
    epsilon_cutoff: float = _setting(0.0, _SHARE, "filters", column="EPSILON_CUTOFF")
    eta_cutoff: float = _setting(0.0, _SHARE, "filters", column="ETA_CUTOFF")
    xtc_probability: float = _setting(0.0, _SHARE, "filters", column="XTC_PROBABILITY")
    xtc_threshold: float = _setting(0.1, _SHARE, column="XTC_THRESHOLD")
    xtc_spared_ids: Collection[int] = _setting(
        (), token_ids(most=MAX_SPARED), "xtc_spared", extends="filters"
    )
    dry_multiplier: float = _setting(0.0, real(0, MAX_PENALTY), "dry")
    dry_base: float = _setting(1.75, real(1, 1e4))
    dry_allowed_length: int = _setting(2, integer(1, MAX_MATCH))
    dry_window: int = _setting(0, _COUNT, column="DRY_WINDOW")
    dry_breaker_ids: Collection[int] = _setting((), token_ids())
    dry_breaker_sequences: Collection[Sequence[int]] = _setting(
        (), checks.sequences(MAX_BREAKER_SEQUENCES), "dry_sequences", extends="dry"
    )

    logprobs: int | None = _setting(None, integer(0, MAX_LOGPROBS), "logprobs", size=int)
    logprob_token_ids: Sequence[int] = _setting(
        (), token_ids(most=MAX_LOGPROBS), "logprobs", size=len
    )
    watermark: bool | None = _setting(None, checks.flag)
    logits_processor: Callable[[Tensor, Tensor], Tensor] | None = _setting(
        None, checks.function, "processors"
    )

    def __post_init__(self) -> None:
        values = vars(self)
        values.update(_checked({name: values[name] for name in SETTINGS}))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(DEFAULTS | state)  # an older pickle lacks the newer settings

    @classmethod
    def from_request(
        cls, body: Mapping[str, Any], dialect: str = "openai", **defaults: Any
    ) -> SamplingParams:
        """The settings in the parsed JSON of a request. Fields about anything else are passed over.

        Args:
            dialect: Whose names, defaults and special values it has: "openai", "vllm",
                "llama.cpp" or "ollama".
            defaults: Settings that the server knows, such as the model's `stop_token_ids`. They
                replace the dialect's defaults, and give way to the request.

        Raises:
            ValueError: A field is not valid, or switches on a sampling option that we lack.
        """
        return cls(**read_request(body, dialect, defaults, SETTINGS))

    def features(self) -> dict[str, str]:
        """Each optional feature that these settings need, with a setting that needs it."""
        values = vars(self)
        needed = {feature: name for name, feature, off in _FEATURES if values[name] != off}
        return needed | {"watermark": "watermark"} if self.watermark else needed


SETTINGS: dict[str, Setting] = {f.name: f.metadata["setting"] for f in fields(SamplingParams)}
DEFAULTS: dict[str, Any] = {name: setting.default for name, setting in SETTINGS.items()}
COLUMNS = {name: setting.column for name, setting in SETTINGS.items() if setting.column}
_CHECKS = {name: setting.rule.check for name, setting in SETTINGS.items()}
_CHECKS |= {"step": _COUNT.check, "forced_tokens": integer(-1, MAX_VOCAB_SIZE - 1).check}
_FEATURES = [(name, s.feature, s.default) for name, s in SETTINGS.items() if s.feature]
_NEEDS = [(name, s.needs, s.default) for name, s in SETTINGS.items() if s.needs]


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """Every setting, with those that are given in plain form."""
    values = DEFAULTS.copy()
    for name, value in given.items():
        if name not in values:
            raise TypeError(f"SamplingParams() got an unexpected keyword argument {name!r}")
        if value is not None and value is not values[name]:
            values[name] = _CHECKS[name](name, value)
    for name, needs, off in _NEEDS:
        if values[name] != off and not all(values[other] for other in needs):
            raise ValueError(f"{name} needs {' and '.join(needs)}")
    if values["thinking_message_ids"]:
        _check_message(values)
    return values


def _check_message(values: dict[str, Any]) -> None:
    """A marker that begins in the message would cut it short, or open thinking again for ever."""
    message = values["thinking_message_ids"]
    closing = message + values["thinking_end_ids"]
    for name in ("thinking_start_ids", "thinking_end_ids"):
        marker = values[name]
        if marker and any(closing[i : i + len(marker)] == marker for i in range(len(message))):
            raise ValueError(f"thinking_message_ids holds {name}; give the message alone")


_init_every_field = SamplingParams.__init__


@wraps(_init_every_field)
def _init(self: SamplingParams, **given: Any) -> None:
    """A server makes one for each request, so pay only for the settings that are given."""
    if type(self) is SamplingParams:
        object.__setattr__(self, "__dict__", _checked(given))
    else:  # a subclass may have a `__post_init__` of its own
        _init_every_field(self, **given)


SamplingParams.__init__ = _init  # type: ignore[method-assign, assignment]


def check_setting(name: str, value: Any, label: str | None = None) -> Any:
    """Return a setting in plain form, or raise `ValueError` with its value and range."""
    if value is None and name in DEFAULTS:
        return DEFAULTS[name]
    return _CHECKS[name](label or name, value)


def seed_words(seed: int) -> tuple[int, int]:
    """The low and high halves of a seed modulo 2**64, each as a signed 32-bit integer."""
    low, high = seed % 2**32, seed // 2**32
    return (low + 2**31) % 2**32 - 2**31, (high + 2**31) % 2**32 - 2**31
