"""The draw of an engine that applies its own filters and gives each seeded row a generator."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...interface.checks import check_integer
from ...interface.generator import SeededGenerator
from ...interface.limits import MAX_COUNTER, MAX_ROWS, MAX_VOCAB_SIZE
from ...interface.memory import readable
from ...interface.noise import noise_keys
from ...interface.params import seed_words
from ...interface.tensors import bucket, concrete_device
from ..portable.scores import first_highest
from .noise import token_noise
from .runtime import buckets, runtime_for
from .startup import check_known_answers

_LEAST_NOISE = 2.0**-64  # a device's own noise may be 0, and 0 / 0 would spoil the row


@torch.compiler.disable  # a caller's graph would hold the steps as constants
def random_sample(probs: Tensor, generators: Mapping[int, torch.Generator]) -> Tensor:
    """Draw int64 [rows] from `probs` [rows, vocabulary], on their device.

    A row with a `SeededGenerator` gets tokendraw's noise for that seed and step. Each such
    generator then advances by one step, however many rows it serves. A row with another kind of
    generator draws from it, and any other row from the device's global generator.

    With no `SeededGenerator` this is the engine's own draw, which overwrites `probs`.
    Raises `ValueError` for a bad argument, before any generator advances.
    """
    if isinstance(probs, Tensor):
        probs = readable("probs", probs)
    _check_arguments(probs, generators)
    seeded = {row: g for row, g in generators.items() if isinstance(g, SeededGenerator)}
    if not seeded:
        return probs.div_(_stock_noise(probs, generators, probs.dtype)).argmax(dim=-1).view(-1)

    runtime = runtime_for(probs.device)
    check_known_answers(runtime, probs.device)
    runtime.end_graph()
    noise = _stock_noise(probs, generators, torch.float32)
    runtime.end_graph()
    rows, keys = _upload_keys(seeded, probs.device)
    noise.index_copy_(0, rows, runtime.run(token_noise, keys, probs.shape[1]))
    tokens = runtime.run(_race, probs, noise)
    for generator in {id(generator): generator for generator in seeded.values()}.values():
        generator.step += 1
    return tokens


def warmup_random_sample(rows: int, vocab_size: int, device: str | torch.device) -> None:
    """Build each graph that `random_sample` needs for float32 `probs` of this shape."""
    rows = check_integer("rows", rows, 1, MAX_ROWS)
    vocab_size = check_integer("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
    device = concrete_device(device)
    for count in (0, *buckets(rows)):
        probs = torch.ones(rows, vocab_size, dtype=torch.float32, device=device)
        runtime_for(device).end_graph()
        random_sample(probs, dict.fromkeys(range(min(count, rows)), SeededGenerator(0)))
        runtime_for(device).end_graph()


def _check_arguments(probs: Tensor, generators: Mapping[int, torch.Generator]) -> None:
    if not isinstance(probs, Tensor) or probs.ndim != 2 or not probs.is_floating_point():
        raise ValueError("probs must be a floating-point tensor of shape [rows, vocabulary]")
    check_integer("probs.shape[1]", probs.shape[1], 1, MAX_VOCAB_SIZE)
    if not isinstance(generators, Mapping):
        raise ValueError(f"generators must map rows to generators, not {type(generators).__name__}")
    for row, generator in generators.items():
        check_integer("row", row, 0, len(probs) - 1)
        if not isinstance(generator, torch.Generator):
            raise ValueError(f"generators[{row}]={generator!r} must be a torch.Generator")
        if isinstance(generator, SeededGenerator):
            check_integer(f"generators[{row}].step", generator.step, 0, MAX_COUNTER - 1)


def _stock_noise(
    probs: Tensor, generators: Mapping[int, torch.Generator], dtype: torch.dtype
) -> Tensor:
    noise = torch.empty_like(probs, dtype=dtype)
    if len(generators) < len(probs):
        noise.exponential_()
    for row, generator in generators.items():
        if not isinstance(generator, SeededGenerator):
            noise[row].exponential_(generator=generator)
    return noise


def _upload_keys(
    seeded: Mapping[int, SeededGenerator], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The rows and their keys, made on the host. The last is repeated to fill the bucket."""
    entries = [(row, *seed_words(g.initial_seed()), g.step) for row, g in seeded.items()]
    entries += entries[-1:] * (bucket(len(entries)) - len(entries))
    rows, seed_low, seed_high, step = torch.tensor(entries, device="cpu").unbind(1)
    words = torch.stack(noise_keys(seed_low, seed_high, step, torch.zeros_like(step)), 1)
    with torch.inference_mode(False):  # as in the sampler, so that both share the noise's graphs
        return rows.contiguous().to(device), words.int().to(device)


def _race(probs: Tensor, noise: Tensor) -> Tensor:
    return first_highest(probs.float() / noise.clamp(min=_LEAST_NOISE)).long()
