"""The contract with a full sort, and no base class."""

import math

import torch

import tokendraw
from tokendraw.interface.call import check_call
from tokendraw.interface.limits import TOP_P_MARGIN
from tokendraw.interface.noise import noise_keys, token_noise
from tokendraw.interface.row_requests import RowRequests

from .logprobs import write_logprobs
from .penalties import penalised


class PlainSampler:
    def __init__(self, device, config):
        self.device, self.config = device, config

    def warmup(self):
        return tokendraw.WarmupReport()

    @torch.no_grad()
    def sample(self, logits, batch, *, out=None):
        out = check_call(self, logits, batch, out)
        size, requests = self.config.vocab_size, RowRequests(batch, self.config)
        rows, raw = requests.settings, logits[:, :size]
        logits = (penalised(raw, requests) if "penalties" in self.config.features else raw).double()

        # The filters keep a prefix of the tokens in order.
        values, order = logits.sort(descending=True, stable=True)
        peak, rank = values[:, :1], torch.arange(size)
        levels = ((values - peak) / rows.temperature).masked_fill(values == peak, 0)
        kept = (levels >= rows.min_p.log()) & (rank < rows.top_k) & (rows.temperature > 0)
        mass = levels.exp() * kept
        through = mass.cumsum(1)
        kept &= (through - mass < through[:, -1:] * rows.top_p * TOP_P_MARGIN) | (rows.top_p == 1)

        # Gumbel-max among those. The first token always stays.
        keys = noise_keys(rows.seed_low, rows.seed_high, rows.step, rows.sample_index)
        scores = levels - token_noise(keys, size, torch.float64).gather(1, order).log()
        kept |= rank == 0
        scores = scores.where(kept, -math.inf)
        out.tokens.copy_(scores.scatter(1, order, scores).argmax(1))

        # A later status outranks an earlier one.
        out.status.zero_()
        out.status[peak[:, 0] == -math.inf] = tokendraw.Status.EMPTY
        out.status[logits.isnan().any(1)] = tokendraw.Status.NAN
        out.status[rows.invalid[:, 0]] = tokendraw.Status.INVALID
        out.status[rows.padding[:, 0]] = tokendraw.Status.OK
        drawn = (out.status == tokendraw.Status.OK) & ~rows.padding[:, 0]
        out.tokens[~drawn] = 0

        if out.logprobs is not None:
            processed = logits.scatter(1, order, values.where(kept, -math.inf))
            sources = {"raw": raw, "temperature": logits, "processed": processed}
            mode = self.config.logprobs_mode
            temperature = torch.ones_like(rows.temperature) if mode == "raw" else rows.temperature
            write_logprobs(out, sources[mode].double(), temperature, drawn, requests)
        return out
