"""Logprobs over the whole vocabulary, from those that a backend reports for each slice."""

import math

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.logprobs import Logprobs
from ...interface.result import Status
from ...registry.selection import create_sampler
from .ranks import Ranks
from .slices import Slice


class Reporter:
    """Ranks exchange logits and not logprobs, whose rounding would break ties between slices."""

    def __init__(
        self,
        ranks: Ranks,
        own: Slice,
        device: torch.device,
        config: SamplerConfig,
        backend: str | None,
    ) -> None:
        self._ranks, self._own = ranks, own
        local = SamplerConfig(
            vocab_size=max(own.width, 1),
            max_requests=config.max_rows,
            dtypes=config.dtypes if config.logprobs_mode == "raw" else (),
            features={"logprobs", "entropy"}.intersection(config.features),
            logprobs_mode="temperature",
            max_logprobs=max(config.max_logprobs, 1),
            max_logprob_token_ids=0,
        )
        self.sampler = create_sampler(device, local, backend=backend)
        self._slots = torch.arange(config.max_rows, device=device)

    def write(
        self,
        out: Logprobs,
        values: Tensor,
        temperature: Tensor,
        tokens: Tensor,
        wanted: Tensor,
        named: Tensor,
    ) -> None:
        """`values` are the slice's logits in the config's mode. `wanted` is -1 to blank a row."""
        asked = torch.cat([tokens, named], 1)
        summaries = self._ranks.gather(*self._summary(values, temperature, asked))
        ids, tops, at_asked, log_masses, entropies = summaries
        at_asked, peaks = at_asked.amax(1), tops[:, :, 0]
        tops, order = (tops.flatten(1) + 0.0).sort(dim=1, descending=True, stable=True)
        ids, peak = ids.flatten(1).gather(1, order), tops[:, :1]
        greedy = temperature == 0
        reported = (wanted >= 0) & (peak > -math.inf) & ~log_masses.isnan().any(1)

        def levels(logits: Tensor) -> Tensor:
            return ((logits.double() - peak) / temperature).masked_fill(logits == peak, 0)

        shares = levels(peaks) + log_masses[:, :, 0]
        log_mass = shares.logsumexp(1, keepdim=True).masked_fill(greedy, 0)

        def logprobs(logits: Tensor, of: Tensor) -> tuple[Tensor, Tensor]:
            possible = reported & (logits > -math.inf) & ((peak < math.inf) | (logits == peak))
            possible &= ~greedy | (of == ids[:, :1])
            return (levels(logits) - log_mass).masked_fill(~possible, -math.inf), possible

        width = out.top.shape[1]
        top, listed = logprobs(tops[:, :width], ids[:, :width])
        listed &= torch.arange(width, device=ids.device) < wanted
        out.top.copy_(top.masked_fill(~listed, -math.inf))
        out.top_ids.copy_(ids[:, :width].masked_fill(~listed, -1))
        found, possible = logprobs(at_asked, asked)
        out.named.copy_(found[:, 1:])
        out.chosen.copy_(found[:, 0].masked_fill(~reported[:, 0], math.nan))
        out.rank.copy_((self._ahead(values, tokens, at_asked[:, :1]) + 1) * possible[:, 0])
        if out.entropy is not None:
            weights = (shares - log_mass).exp()
            entropy = (weights * entropies[:, :, 0] + torch.special.entr(weights)).sum(1)
            out.entropy.copy_(entropy.where(~greedy[:, 0], 0).where(reported[:, 0], math.nan))

    def _summary(self, values: Tensor, temperature: Tensor, asked: Tensor) -> tuple[Tensor, ...]:
        """The likeliest ids and their logits, the logits of `asked`, log mass and entropy."""
        slots = self._slots[: len(values)]
        first_only = torch.ones_like(slots, dtype=torch.int32)
        batch = Batch(
            slots=slots, steps=slots, seed=slots, temperature=temperature[:, 0], top_k=first_only
        )
        result = self.sampler.sample(values, batch)
        local, status = result.logprobs, result.status[:, None]
        assert local is not None
        ids = (local.top_ids + self._own.start).masked_fill(local.top_ids < 0, -1)
        # The first token's level is 0, so its logprob is minus the log of the slice's mass.
        log_mass = (-local.top[:, :1]).masked_fill(status == Status.EMPTY, 0)
        log_mass = log_mass.masked_fill(status == Status.NAN, math.nan)
        entropy = log_mass if local.entropy is None else local.entropy[:, None].nan_to_num()
        return ids, self._own.read(values, ids), self._own.read(values, asked), log_mass, entropy

    def _ahead(self, values: Tensor, tokens: Tensor, logit: Tensor) -> Tensor:
        """int32 [rows]: how many tokens, on all ranks, come before each row's own."""
        earlier = torch.arange(values.shape[1], device=values.device) < tokens - self._own.start
        logit = logit.to(values.dtype)
        ahead = (values > logit) | (values == logit) & earlier
        return self._ranks.add(ahead.sum(1, dtype=torch.int32))
