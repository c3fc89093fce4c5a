"""What a sampler is built for."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from . import limits
from .checks import check_choice, check_integer, check_names
from .features import IMPLIED, LOGPROBS_MODES
from .orders import DEFAULT_ORDER, Order, check_order
from .watermark import Watermark

LOGITS_DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in limits.DTYPE_NAMES)

_RANGES = {
    "vocab_size": (1, limits.MAX_VOCAB_SIZE),
    "max_requests": (1, limits.MAX_REQUESTS),
    "max_rows": (0, limits.MAX_ROWS),
    "max_history": (1, limits.MAX_HISTORY),
    "max_banned_sequences": (1, limits.MAX_BANNED_SEQUENCES),
    "max_logprobs": (0, limits.MAX_LOGPROBS),
    "max_logprob_token_ids": (0, limits.MAX_LOGPROBS),
    "mask_width": (0, limits.MAX_VOCAB_SIZE),
    "max_drafts": (1, limits.MAX_DRAFTS),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, kw_only=True)
class SamplerConfig:
    """The sizes and features that decide a sampler's memory and warm-up.

    Attributes:
        vocab_size: Columns at or past it are padding.
        max_requests: The most slots that a batch's settings may have.
        max_rows: The most rows in one call. 0, the default, allows one for each request, and
            under "speculation" one more for each draft.
        dtypes: The dtypes that the logits may have. float32 is always added.
        features: The optional features in use. A backend that lacks one is refused.
        order: Whose order of filters to follow: "vllm", "transformers", "llama.cpp" or "sglang";
            or a list of stages. Those that it leaves out still apply, in their places in "vllm".
        max_history: The longest prompt and output of a request whose settings look at them.
        max_banned_sequences: For one request, not counting those of a single token.
        logprobs_mode: Logprobs are of the model's logits ("raw"), of those after edits and
            temperature ("temperature"), or of the distribution drawn from ("processed").
            "vllm:" and the name of one of vLLM's modes gives what vLLM reports in it.
        max_logprobs: The width of the lists of likeliest tokens.
        max_logprob_token_ids: The width of the lists of named tokens.
        mask_width: How many ids a sampling mask lists before its bitmask takes over.
        watermark: Marks every request that does not opt out.
        max_drafts: The most draft tokens for one request.
    """

    vocab_size: int
    max_requests: int = 256
    max_rows: int = 0
    dtypes: Collection[torch.dtype] = LOGITS_DTYPES
    features: Collection[str] = ()
    order: Order = DEFAULT_ORDER
    max_history: int = 32_768
    max_banned_sequences: int = 128
    logprobs_mode: str = "raw"
    max_logprobs: int = 20
    max_logprob_token_ids: int = 16
    mask_width: int = 256
    watermark: Watermark | None = None
    max_drafts: int = 8

    def __post_init__(self) -> None:
        values = vars(self)
        for name, (low, high) in _RANGES.items():
            values[name] = check_integer(name, values[name], low, high)
        if not isinstance(self.dtypes, Collection) or any(
            dtype not in LOGITS_DTYPES for dtype in self.dtypes
        ):
            raise ValueError(f"dtypes={self.dtypes!r} must be a list drawn from {LOGITS_DTYPES}")
        values["dtypes"] = tuple(d for d in LOGITS_DTYPES if d in (*self.dtypes, torch.float32))
        values["order"] = check_order(self.order)
        check_choice("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        values["features"] = self._all_features()
        rows_each = self.max_drafts + 1 if "speculation" in self.features else 1
        values["max_rows"] = self.max_rows or min(self.max_requests * rows_each, limits.MAX_ROWS)

    @property
    def has_own_prf(self) -> bool:
        """Whether the watermark hashes with a user's torch ops, which no kernel can call."""
        return self.watermark is not None and self.watermark.prf is not None

    def _all_features(self) -> tuple[str, ...]:
        features = set(check_names("features", self.features))
        features |= {needed for feature, needed in IMPLIED.items() if feature in features}
        features -= {"vllm_logprobs", "custom_orders"}
        if "logprobs" in features and LOGPROBS_MODES[self.logprobs_mode].as_vllm:
            features.add("vllm_logprobs")
        if self.order != DEFAULT_ORDER:
            features.add("orders")
        if not isinstance(self.order, str):
            features.add("custom_orders")
        if self.watermark is not None or "watermark" in features:
            if not isinstance(self.watermark, Watermark):
                raise ValueError(
                    f"watermark must be a Watermark, not {type(self.watermark).__name__}"
                )
            if "rejection" in features:
                raise ValueError(
                    "the 'rejection' rule would lose the watermark; verify without draft logits"
                )
            features.add("watermark")
        return tuple(sorted(features))


def require_feature(config: SamplerConfig, feature: str, asker: str) -> None:
    """Raise `ValueError` unless the config lists the feature that the setting `asker` needs."""
    if feature not in config.features:
        raise ValueError(f"{asker} needs the feature {feature!r}, which the config does not list")
