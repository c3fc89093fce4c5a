"""Sets of tokens as bool [rows, vocab_size], from the forms in which they are kept."""

import torch
from torch import Tensor


def from_bitmask(words: Tensor, vocab_size: int) -> Tensor:
    shifts = torch.arange(32, dtype=torch.int32, device=words.device)
    return ((words[:, :, None] >> shifts) & 1).flatten(1)[:, :vocab_size] != 0


def from_list(tokens: Tensor, chosen: Tensor, vocab_size: int) -> Tensor:
    """The `tokens` that are True in `chosen`. The rest go to a spare column."""
    flags = torch.zeros(len(tokens), vocab_size + 1, dtype=torch.int8, device=tokens.device)
    index = tokens.masked_fill(~chosen, vocab_size).long()
    return flags.scatter(1, index, 1)[:, :vocab_size] != 0
