"""The watermark's pseudo-random function, `philox4x32-10-v1`."""

import torch
from torch import Tensor

from .noise import WORD, philox
from .watermark import Watermark

CONTEXT_DOMAIN = 0x574D4358
TOKEN_DOMAIN = 0x574D544B


def context_state(key: Tensor, contexts: Tensor) -> tuple[Tensor, ...]:
    """Four words [rows, 1], from int32 keys [rows, 2] and contexts [rows, width], oldest first."""
    width = contexts.shape[1]
    zero = torch.zeros_like(contexts[:, :1], dtype=torch.int64)
    state: tuple[Tensor, ...] = (zero + CONTEXT_DOMAIN, zero + width, zero, zero)
    for start in range(0, width, 4):
        block = [contexts[:, start + i, None] if start + i < width else WORD - i for i in range(4)]
        counter = [word ^ token for word, token in zip(state, block, strict=True)]
        state = philox(counter, (key[:, :1] ^ start, key[:, 1:]))
    return state


def token_words(key: Tensor, contexts: Tensor, tokens: Tensor) -> Tensor:
    """The word of each of `tokens` [rows, n]. One Philox call serves four ids."""
    s0, s1, s2, s3 = context_state(key, contexts)
    words = philox((tokens >> 2, s0, s1, s2), (key[:, :1] ^ s3, key[:, 1:] ^ TOKEN_DOMAIN))
    even, odd = (torch.where(tokens & 2 == 0, words[i], words[i + 2]) for i in (0, 1))
    return torch.where(tokens & 1 == 0, even, odd)


def philox_uniforms(key: Tensor, contexts: Tensor, tokens: Tensor) -> Tensor:
    return uniforms_of(token_words(key, contexts, tokens) >> 8)


def uniforms_of(top_bits: Tensor) -> Tensor:
    """(m + 1) / (2^24 + 1) for a word's top 24 bits m: the float32 just under (m + 1) / 2^24."""
    return (top_bits + 1).float() * (2.0**-24 * (1 - 2.0**-24))


def uniforms(watermark: Watermark, key: Tensor, contexts: Tensor, tokens: Tensor) -> Tensor:
    """u(token), float32 [rows, n], from the watermark's function. Its noise is E = -log u."""
    if watermark.prf is None:
        return philox_uniforms(key, contexts, tokens)
    values = watermark.prf(key, contexts, tokens)
    if not isinstance(values, Tensor) or values.shape != tokens.shape:
        raise ValueError(f"the watermark's prf must return a tensor of shape {list(tokens.shape)}")
    return values.float().nan_to_num(0.5).clamp(2.0**-126, 1 - 2.0**-24)
