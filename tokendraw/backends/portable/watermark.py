"""Which rows a watermark marks, and what its function is given for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...interface import prf
from ...interface.noise import philox
from ...interface.options import RowOptions
from ...interface.rows import RowSettings
from ...interface.state import Integer, Real, Uses
from ...interface.watermark import Watermark
from .history import uses
from .scores import ids_of, is_greedy


class Marks(NamedTuple):
    marked: Tensor  # bool [rows, 1]
    keys: Tensor  # int32 [rows, 2]
    contexts: Tensor  # int32 [rows, width], oldest first


def find_marks(
    settings: RowSettings,
    options: RowOptions,
    history: Tensor,
    repeats: Tensor | None,
    skip: Tensor | None,
    toss: Tensor | None,
    width: int,
    scope: str,
) -> Marks:
    """`repeats` is None under the scope "none", and `toss` is None if there is one key."""
    integers, reals = options.integers, options.reals
    assert integers is not None and reals is not None
    written = settings.step - integers[:, Integer.PROMPT_LENGTH, None]
    latest = history[:, :width]
    contexts = latest.masked_fill((ids_of(latest) >= written) | (latest < 0), -1).flip(1)

    marked = uses(integers, Uses.WATERMARK) & ~is_greedy(settings)
    if skip is not None:
        marked = marked & ~skip[:, None]
    if repeats is not None:
        ages = ids_of(repeats)
        earlier = (repeats >= width) & (ages < integers[:, Integer.WATERMARK_WINDOW, None])
        if scope == "all":
            marked = marked & (written >= width)
        else:
            earlier = earlier & (ages + width < written)
        marked = marked & ~earlier.any(1, keepdim=True)

    keys = integers[:, Integer.KEY_A_LOW : Integer.KEY_B_LOW].clone()
    if toss is not None:
        second = integers[:, Integer.KEY_B_LOW : Integer.KEY_B_HIGH + 1]
        keys = torch.where(toss < reals[:, Real.WATERMARK_ALPHA, None], second, keys)
    return Marks(marked, keys, contexts)


def philox_uniforms(keys: Tensor, contexts: Tensor, vocab_size: int) -> Tensor:
    """u(token) from the built-in function, with one Philox call for each four ids."""
    s0, s1, s2, s3 = prf.context_state(keys, contexts)
    fours = torch.arange(-(-vocab_size // 4), device=keys.device)
    key = keys[:, :1] ^ s3, keys[:, 1:] ^ prf.TOKEN_DOMAIN
    words = torch.stack(philox((fours, s0, s1, s2), key), 2).flatten(1)
    return prf.uniforms_of(words[:, :vocab_size] >> 8)


def own_uniforms(watermark: Watermark, keys: Tensor, contexts: Tensor, vocab_size: int) -> Tensor:
    """u(token) from the user's `prf`."""
    tokens = torch.arange(vocab_size, device=keys.device).repeat(len(keys), 1)
    return prf.uniforms(watermark, keys, contexts.long(), tokens)


def race_in_float64(logits: Tensor, u: Tensor, settings: RowSettings) -> Tensor:
    """The scores of marked rows. Those of greedy rows mean nothing."""
    wide = logits.double()
    levels = (wide - wide.amax(1, keepdim=True)) / settings.temperature
    return levels - (-u.double().log()).log()


def holds_float64(device: torch.device) -> bool:
    """Some devices refuse the dtype, and some take it and keep 32 bits."""
    try:
        one = torch.ones(1, dtype=torch.float64, device=device)
        return bool(one + 2.0**-40 > one)
    except (RuntimeError, TypeError):
        return False
