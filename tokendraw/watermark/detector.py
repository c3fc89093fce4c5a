"""Scores tokens against a watermark's key."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.checks import check_real, flag
from ..interface.params import seed_words
from ..interface.prf import uniforms
from ..interface.watermark import Watermark, keys_in_use
from ..requests.history import TokenIds, real_tokens


@dataclass(frozen=True, kw_only=True)
class Detection:
    """The evidence for a mark.

    Attributes:
        score: Without the mark, its expected value is `num_scored_tokens`.
        p_value: The chance of so high a score in a text that was not made with this key.
        is_watermarked: Whether `p_value` is at most the threshold.
    """

    score: float
    p_value: float
    num_scored_tokens: int
    is_watermarked: bool


def detect(
    text: str | TokenIds,
    watermark: Watermark,
    *,
    tokenizer: Any = None,
    threshold: float = 0.01,
    deduplicate: bool = True,
) -> Detection:
    """Test generated text or token ids, without their prompt, for `watermark`. Runs on the CPU.

    Args:
        watermark: Its key, `context_width`, `alpha` and `prf` must be those of the sampler.
        tokenizer: For a string: the model's transformers tokenizer.
        deduplicate: Score only the first token after each context. Without this, a text that
            repeats itself gets a p-value that means nothing.
    """
    if not isinstance(watermark, Watermark):
        raise ValueError(f"watermark must be a Watermark, not {type(watermark).__name__}")
    threshold = check_real("threshold", threshold, 0, 1)
    if isinstance(text, str):
        if tokenizer is None:
            raise ValueError("a string needs the model's tokenizer; pass it, or pass token ids")
        text = tokenizer.encode(text, add_special_tokens=False)
    ids = real_tokens("ids", text, 2**31).astype(np.int64)  # type: ignore[arg-type]
    width = watermark.context_width
    contexts = np.lib.stride_tricks.sliding_window_view(np.r_[[-1] * width, ids], width)[:-1]
    scored = np.arange(len(ids))
    if flag("deduplicate", deduplicate):
        scored = np.unique(contexts, axis=0, return_index=True)[1]
    if not len(scored):
        return Detection(score=0.0, p_value=1.0, num_scored_tokens=0, is_watermarked=False)

    pairs = torch.from_numpy(contexts[scored]), torch.from_numpy(ids[scored, None])
    shares = (1 - (watermark.alpha or 0), watermark.alpha or 0)
    by_key = zip(shares, keys_in_use(watermark), strict=True)
    score = sum(share * _evidence(watermark, key, *pairs) for share, key in by_key if share)
    # The gamma law with the score's mean and variance, which is exact for equal shares or one key.
    variance = sum(share**2 for share in shares)
    shape, point = torch.tensor([len(scored), score], dtype=torch.float64, device="cpu") / variance
    p_value = float(torch.special.gammaincc(shape, point))
    return Detection(
        score=score,
        p_value=p_value,
        num_scored_tokens=len(scored),
        is_watermarked=p_value <= threshold,
    )


def _evidence(watermark: Watermark, key: int, contexts: Tensor, tokens: Tensor) -> float:
    """A sum of terms that are Exp(1) without the mark, and larger with it."""
    words = contexts.new_tensor(seed_words(key), dtype=torch.int32).repeat(len(tokens), 1)
    return -float(torch.log1p(-uniforms(watermark, words, contexts, tokens).double()).sum())
