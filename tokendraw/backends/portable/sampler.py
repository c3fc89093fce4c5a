"""The sampler, as four stages that a subclass can replace one at a time."""

import math

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import admit_call
from ...interface.config import SamplerConfig
from ...interface.errors import BackendError
from ...interface.noise import noise_keys, token_noise
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult, accept_drafts, admit_verify
from .chunk import Chunk, split_rows
from .filters import keep_min_p, keep_prefix, keep_top_k, keep_top_p
from .pipeline import Pipeline
from .radix import radix_search
from .rejection import Proposals, locate_drafts
from .results import write_outcome
from .scores import first_highest, is_greedy
from .torch_kernels import TorchKernels, counters
from .watermark import holds_float64

_CHUNK_LOGITS_ON_CPU = 2**19
_CHUNK_LOGITS = 2**23
_SHORTLIST_SHARE = 16  # `topk` is used for at most one token in this many


class PortableSampler:
    """Samples with plain torch ops, a bounded chunk of rows at a time.

    A chunk goes through `load`, `truncate`, `noise` and `pick`. Override any of them. A stage
    leaves its arguments unchanged, and its result for a row depends on that row alone. Checks,
    statuses, non-finite rows and the optional features are dealt with between the stages.

    Each call reads a few integers back from the device, to skip the work that no row asks for.
    Only a watermark that asks for float64 uses it, and raises `BackendError` where there is none.
    """

    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        if config.watermark and config.watermark.float64 and not holds_float64(device):
            raise BackendError(f"{device} has no float64; give the Watermark float64=False")
        self.device, self.config = device, config

    def warmup(self) -> WarmupReport:
        """Nothing is compiled. Override this if a stage of yours compiles."""
        return WarmupReport()

    @torch.no_grad()
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        logits, _, batch, out = admit_call(self, logits, batch, out)
        self._fill(out, logits, batch, None)
        return out

    @torch.no_grad()
    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        logits, _, batch, draft_logits, out = admit_verify(self, logits, batch, draft_logits, out)
        self._fill(out.rows, logits, batch, draft_logits)
        return accept_drafts(batch, out)

    def load(self, logits: Tensor, chunk: Chunk) -> Tensor:
        """The caller's logits, of any dtype and strides, as contiguous float32 [rows, vocab]."""
        return logits.float().contiguous()

    def truncate(self, logits: Tensor, chunk: Chunk) -> Tensor:
        """`logits` with -inf at the tokens that min-p, top-k and top-p drop.

        They hold no NaN, and each row's maximum is finite. A greedy row needs only to keep its
        first token. This stage and `noise` are skipped if every row of the batch is greedy.
        Another order than the default calls it more than once, with some of the three turned off.
        """
        settings, needs = chunk.settings, chunk.needs
        if "min_p" in needs.steps:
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
        keys = noise_keys(*counters(chunk.settings))
        return token_noise(keys, self.config.vocab_size, torch.float32)

    def pick(self, scores: Tensor, chunk: Chunk) -> Tensor:
        """Integers [rows]: the id of each row's highest score, and the lowest id among equals."""
        return first_highest(scores)

    def _fill(
        self, out: SampleResult, logits: Tensor, batch: Batch, draft_logits: Tensor | None
    ) -> None:
        config, kernels, proposals = self.config, TorchKernels(self), None
        budget = _CHUNK_LOGITS_ON_CPU if self.device.type == "cpu" else _CHUNK_LOGITS
        for chunk in split_rows(batch, config, budget):
            if draft_logits is not None and batch.drafts is not None:
                owners, depths, tokens, judged = locate_drafts(batch.drafts, chunk.rows)
                drafted = draft_logits[owners, depths, : config.vocab_size].float()
                proposals = Proposals(drafted, tokens, judged)
            raw = self.load(logits[chunk.rows, : config.vocab_size], chunk)
            write_outcome(Pipeline(kernels, config, chunk).draw(raw, proposals), out, chunk.rows)


def _keep_top(logits: Tensor, chunk: Chunk) -> Tensor:
    settings = chunk.settings
    if "top_k" in chunk.needs.steps:
        settings = settings._replace(top_k=settings.top_k.clamp(max=logits.shape[1]))
        logits = keep_top_k(logits, settings, radix_search)
    if "top_p" in chunk.needs.steps:
        logits = keep_top_p(logits, settings, radix_search)
    return logits
