"""Which rows a watermark marks, and with what noise."""

import torch
from torch import Tensor

from ...interface.prf import uniforms
from ...interface.state import Integer, Real, Uses
from ...interface.watermark import Watermark
from .request import Request


def marked_noise(
    request: Request, watermark: Watermark, toss: float, device: torch.device
) -> Tensor | None:
    """E(token) in float64, or None for a row that keeps its ordinary noise."""
    if not request.uses(Uses.WATERMARK) or _repeats(request, watermark):
        return None
    width = watermark.context_width
    output = request.history[request.integers[Integer.PROMPT_LENGTH] :]
    context = ([-1] * width + output)[-width:]
    low = Integer.KEY_B_LOW if toss < request.reals[Real.WATERMARK_ALPHA] else Integer.KEY_A_LOW
    key = torch.tensor([request.integers[low : low + 2]], dtype=torch.int32, device=device)
    tokens = torch.arange(request.state.config.vocab_size, device=device)[None]
    u = uniforms(watermark, key, torch.tensor([context], device=device), tokens)
    return -u[0].double().log()


def _repeats(request: Request, watermark: Watermark) -> bool:
    """Whether this context has come before. A padded one never has; "all" skips it all the same."""
    width, scope, length = watermark.context_width, watermark.deduplicate_contexts, request.step
    prompt_length = request.integers[Integer.PROMPT_LENGTH]
    if scope == "none" or length - prompt_length < width:
        return scope == "all"
    start = 0 if scope == "all" else prompt_length
    earlier = range(max(start, length - request.integers[Integer.WATERMARK_WINDOW]), length)
    return any(request.repeat_length(position, start, width) == width for position in earlier)
