"""Takes a chunk through the filters, in the config's order."""

from dataclasses import replace

import torch
from torch import Tensor

from ...interface.config import SamplerConfig
from ...interface.features import ORDERS, temperature_first
from ...interface.noise import Purpose
from ...interface.rows import RowSettings
from .chunk import Chunk
from .extra_filters import keep_epsilon, keep_eta, keep_top_n_sigma, keep_xtc
from .kernels import Kernels
from .scores import at_unit_temperature, is_greedy, keep_first

_CORE = ("min_p", "top_k", "top_p")  # in the order in which `truncate` applies them
_PLAIN = {"top_n_sigma": keep_top_n_sigma, "epsilon_cutoff": keep_epsilon, "eta_cutoff": keep_eta}
# Without these, nothing but the draw looks at what a greedy row keeps after its first token.
_SEE_THE_SUPPORT = ("filters", "orders", "masks", "logprobs", "rejection")


def _runs(order: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """The steps of an order, with those together that one call of `truncate` can take."""
    runs: list[tuple[str, ...]] = []
    for step in order:
        if runs and runs[-1][-1] in _CORE and step in _CORE[_CORE.index(runs[-1][-1]) :]:
            runs[-1] += (step,)
        else:
            runs.append((step,))
    return tuple(runs)


_RUNS = {name: _runs(order) for name, order in ORDERS.items()}


def keep_support(kernels: Kernels, config: SamplerConfig, logits: Tensor, chunk: Chunk) -> Tensor:
    """Screened `logits`, with -inf at the tokens that cannot be drawn."""
    run, settings, reals = kernels.run, chunk.settings, chunk.options.reals
    temperature_last = not temperature_first(config.order)
    if temperature_last:
        settings = run(at_unit_temperature, settings)
    for steps in _RUNS[config.order]:
        step = steps[0]
        if step in _CORE:
            part = chunk if steps == _CORE else _with_only(steps, kernels, config, chunk, settings)
            if "truncate" in chunk.needs.steps:
                logits = kernels.truncate(logits, part)
            if any(feature in config.features for feature in _SEE_THE_SUPPORT):
                logits = run(_narrow_greedy_rows, logits, part.settings)
        elif step not in chunk.needs.steps or reals is None:
            continue
        elif step == "typical_p":
            logits = kernels.keep_typical_p(logits, settings, reals)
        elif step == "xtc":
            logits = run(keep_xtc, logits, settings, reals, kernels.coin(chunk, Purpose.XTC_COIN))
        else:
            logits = run(_PLAIN[step], logits, settings, reals)
    return run(_narrow_greedy_rows, logits, chunk.settings) if temperature_last else logits


def _with_only(
    steps: tuple[str, ...],
    kernels: Kernels,
    config: SamplerConfig,
    chunk: Chunk,
    settings: RowSettings,
) -> Chunk:
    off, needs = tuple(name for name in _CORE if name not in steps), chunk.needs
    candidates = config.vocab_size if "top_k" in off else needs.candidates
    return replace(
        chunk,
        settings=kernels.run(_turn_off, settings, off, config.vocab_size),
        needs=needs._replace(steps=needs.steps - frozenset(off), candidates=candidates),
    )


def _turn_off(settings: RowSettings, names: tuple[str, ...], vocab_size: int) -> RowSettings:
    off = {"min_p": 0, "top_k": vocab_size, "top_p": 1}
    return settings._replace(**{n: torch.full_like(getattr(settings, n), off[n]) for n in names})


def _narrow_greedy_rows(logits: Tensor, settings: RowSettings) -> Tensor:
    return keep_first(logits, is_greedy(settings))
