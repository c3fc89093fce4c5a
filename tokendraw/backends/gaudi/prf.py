"""The watermark's function of `tokendraw.interface.prf`, in int32 and float32 alone."""

import torch
from torch import Tensor

from ...interface.prf import CONTEXT_DOMAIN, TOKEN_DOMAIN, uniforms_of
from .noise import philox
from .words import split, xor


def philox_uniforms(keys: Tensor, contexts: Tensor, vocab_size: int) -> Tensor:
    """u(token), float32 [rows, vocab_size], from int32 keys and contexts."""
    low, high, width = keys[:, :1], keys[:, 1:], contexts.shape[1]
    state = [split(torch.full_like(low, bits)) for bits in (CONTEXT_DOMAIN, width, 0, 0)]
    for start in range(0, width, 4):
        block = [
            contexts[:, start + i, None] if start + i < width else torch.full_like(low, -1 - i)
            for i in range(4)
        ]
        counter = [xor(word, split(token)) for word, token in zip(state, block, strict=True)]
        state = philox(counter, split(low ^ start), split(high))
    fours = torch.arange(-(-vocab_size // 4), dtype=torch.int32, device=keys.device)
    words = philox(
        [split(fours), *state[:3]], xor(split(low), state[3]), split(high ^ TOKEN_DOMAIN)
    )
    top_bits = torch.stack([word.high * 256 + (word.low >> 8) for word in words], 2)
    return uniforms_of(top_bits.flatten(1)[:, :vocab_size])
