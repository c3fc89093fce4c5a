"""The sampler, as four stages that a subclass can replace one at a time."""

import math

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.config import SamplerConfig
from ...interface.noise import noise_keys, token_noise
from ...interface.result import SampleResult
from ...interface.rows import row_settings
from ...interface.sampler import WarmupReport
from .chunk import Chunk, split_rows
from .filters import keep_min_p, keep_prefix, keep_top_k, keep_top_p
from .radix import BINS, radix_search
from .scores import first_highest, is_greedy, race, screen

_CHUNK_LOGITS_ON_CPU = 2**19
_CHUNK_LOGITS = 2**23
_SHORTLIST_SHARE = 16  # `topk` is used for at most one token in this many


class PortableSampler:
    """Samples with plain torch ops and no float64, a bounded chunk of rows at a time.

    A chunk goes through `load`, `truncate`, `noise` and `pick`. Override any of them. A stage
    leaves its arguments unchanged, and its result for a row depends on that row alone. Checks,
    statuses and non-finite rows are dealt with between the stages.

    Each call reads five integers back from the device, to skip the work that no row asks for.
    """

    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config

    def warmup(self) -> WarmupReport:
        """Nothing is compiled. Override this if a stage of yours compiles."""
        return WarmupReport()

    @torch.no_grad()
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        out = check_call(self, logits, batch, out)
        vocab_size = self.config.vocab_size
        budget = _CHUNK_LOGITS_ON_CPU if self.device.type == "cpu" else _CHUNK_LOGITS
        size = max(1, budget // max(vocab_size, BINS))
        for chunk in split_rows(row_settings(batch, vocab_size), vocab_size, size):
            loaded = self.load(logits[chunk.rows, :vocab_size], chunk)
            scores, status = screen(loaded, chunk.settings)
            if chunk.needs.noise:
                scores = race(self.truncate(scores, chunk), self.noise(chunk), chunk.settings)
            out.tokens[chunk.rows] = self.pick(scores, chunk)
            out.status[chunk.rows] = status[:, 0]
        return out

    def load(self, logits: Tensor, chunk: Chunk) -> Tensor:
        """The caller's logits, of any dtype and strides, as contiguous float32 [rows, vocab]."""
        return logits.float().contiguous()

    def truncate(self, logits: Tensor, chunk: Chunk) -> Tensor:
        """`logits` with -inf at the tokens that min-p, top-k and top-p drop.

        They hold no NaN, and each row's maximum is finite. A greedy row needs only to keep its
        first token. This stage and `noise` are skipped if every row of the batch is greedy.
        """
        settings, needs = chunk.settings, chunk.needs
        if needs.min_p:
            logits = keep_min_p(logits, settings)
        if not 0 < needs.candidates * _SHORTLIST_SHARE <= logits.shape[1]:
            return _keep_top(logits, chunk)
        # The cut-off follows from the highest values alone, whichever ids `topk` takes them from.
        shortlist = _keep_top(logits.topk(needs.candidates, sorted=False).values, chunk)
        cutoff = shortlist.masked_fill(shortlist == -math.inf, math.inf).amin(1, keepdim=True)
        ties = (shortlist == cutoff).sum(1, keepdim=True)
        whole = (settings.top_k > needs.candidates) | is_greedy(settings)
        return keep_prefix(logits, cutoff.masked_fill(whole, -math.inf), ties)

    def noise(self, chunk: Chunk) -> Tensor:
        """E(token) as `tokendraw.interface.noise` defines it, float32 [rows, vocab]."""
        settings = chunk.settings
        keys = noise_keys(
            settings.seed_low, settings.seed_high, settings.step, settings.sample_index
        )
        return token_noise(keys, self.config.vocab_size, torch.float32)

    def pick(self, scores: Tensor, chunk: Chunk) -> Tensor:
        """Integers [rows]: the id of each row's highest score, and the lowest id among equals."""
        return first_highest(scores)


def _keep_top(logits: Tensor, chunk: Chunk) -> Tensor:
    settings = chunk.settings
    if chunk.needs.top_k:
        settings = settings._replace(top_k=settings.top_k.clamp(max=logits.shape[1]))
        logits = keep_top_k(logits, settings, radix_search)
    if chunk.needs.top_p:
        logits = keep_top_p(logits, settings, radix_search)
    return logits
