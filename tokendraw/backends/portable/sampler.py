"""The sampler, as stages that a subclass can replace one at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import admit_call
from ...interface.config import SamplerConfig
from ...interface.errors import BackendError
from ...interface.noise import Purpose, coin, noise_keys, token_noise
from ...interface.result import SampleResult
from ...interface.rows import RowSettings
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult, accept_drafts, admit_verify
from .chunk import Chunk, split_rows
from .filters import Search, keep_min_p, keep_prefix, keep_top_k, keep_top_p
from .needs import Needs
from .pipeline import Pipeline
from .radix import radix_search
from .rejection import Proposals, locate_drafts
from .results import write_outcome
from .scores import first_highest, is_greedy
from .static import StaticChunks
from .watermark import holds_float64, philox_uniforms

_CHUNK_LOGITS_ON_CPU = 2**19
_CHUNK_LOGITS = 2**23
_SHORTLIST_SHARE = 16  # `topk` is used for at most one token in this many

_Output = TypeVar("_Output")


class PortableSampler:
    """Samples with plain torch ops, a bounded chunk of rows at a time.

    A chunk goes through `load`, `truncate`, `noise` and `pick`. Override any of them, or of the
    other public methods. A stage leaves its arguments unchanged, and its result for a row depends
    on that row alone. Checks, statuses, non-finite rows and the optional features are dealt with
    between the stages.

    Each call reads a few integers back from the device, to skip the work that no row asks for.
    Only a watermark that asks for float64 uses it, and raises `BackendError` where there is none.

    Args:
        static_shapes: For a device that compiles a graph for each shape. Nothing is read back, so
            all the work that the config allows is done. A chunk is padded to a power of two, and
            its steps go through `run_graph`.
    """

    __static: StaticChunks | None = None

    def __init__(
        self, device: torch.device, config: SamplerConfig, *, static_shapes: bool = False
    ) -> None:
        if config.watermark and config.watermark.float64 and not holds_float64(device):
            raise BackendError(f"{device} has no float64; give the Watermark float64=False")
        self.device, self.config = device, config
        if static_shapes:
            self.__static = StaticChunks(device, config)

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
        settings, needs, run = chunk.settings, chunk.needs, self._run_step
        if "min_p" in needs.steps:
            logits = run(keep_min_p, logits, settings)
        if not 0 < needs.candidates * _SHORTLIST_SHARE <= logits.shape[1]:
            return self.__keep_top(logits, settings, needs)
        top_k = settings.top_k.clamp(max=needs.candidates)
        # The cut-off follows from the highest values alone, whichever ids `topk` takes them from.
        shortlist = logits.topk(needs.candidates, sorted=False).values
        shortlist = self.__keep_top(shortlist, settings._replace(top_k=top_k), needs)
        cutoff = shortlist.masked_fill(shortlist == -math.inf, math.inf).amin(1, keepdim=True)
        ties = (shortlist == cutoff).sum(1, keepdim=True)
        whole = (settings.top_k > needs.candidates) | is_greedy(settings)
        return keep_prefix(logits, cutoff.masked_fill(whole, -math.inf), ties)

    def noise(self, chunk: Chunk) -> Tensor:
        """E(token) as `tokendraw.interface.noise` defines it, float32 [rows, vocab]."""
        return self.noise_for(Purpose.DRAW, chunk)

    def pick(self, scores: Tensor, chunk: Chunk) -> Tensor:
        """Integers [rows]: the id of each row's highest score, and the lowest id among equals."""
        return self._run_step(_pick, scores)

    # The next three hash in int64. Override them where that has 32 bits, or does not wrap.

    def noise_for(self, purpose: Purpose, chunk: Chunk) -> Tensor:
        """As `noise`, for the draw or for the one after a rejected draft."""
        return self._run_step(_noise, chunk.settings, purpose, self.config.vocab_size)

    def coin_for(self, purpose: Purpose, chunk: Chunk) -> Tensor:
        """As `tokendraw.interface.noise.coin`, float32 [rows, 1]."""
        return self._run_step(_coin, chunk.settings, purpose)

    def watermark_uniforms(self, keys: Tensor, contexts: Tensor) -> Tensor:
        """u(token) of the built-in `prf`, float32 [rows, vocab], from int32 keys and contexts."""
        return self._run_step(philox_uniforms, keys, contexts, self.config.vocab_size)

    def watermark_exponentials(self, uniforms: Tensor) -> Tensor:
        """-log u. Override it if the device's logarithm loses precision near 1."""
        return self._run_step(_minus_log, uniforms)

    def run_graph(self, step: Callable[..., _Output], *args: Any) -> _Output:
        """Under `static_shapes`: call a plain function of tensors and constants, as one graph."""
        return step(*args)

    def end_graph(self) -> None:
        """Under `static_shapes`: keep a lazy device's operations so far out of its next graph."""

    def _run_step(self, step: Callable[..., _Output], *args: Any) -> _Output:
        return step(*args) if self.__static is None else self.run_graph(step, *args)

    @property
    def _cutoff_search(self) -> Search:
        return radix_search if self.__static is None else self.__static.search

    def __keep_top(self, logits: Tensor, settings: RowSettings, needs: Needs) -> Tensor:
        for name, keep in (("top_k", keep_top_k), ("top_p", keep_top_p)):
            if name in needs.steps:
                logits = self._run_step(keep, logits, settings, self._cutoff_search)
        return logits

    def _fill(
        self, out: SampleResult, logits: Tensor, batch: Batch, draft_logits: Tensor | None
    ) -> None:
        if (static := self.__static) is None:
            chunks = _split(self.device, self.config, logits, batch, draft_logits)
        else:
            chunks = static.split(logits, batch, draft_logits, self.run_graph, self.end_graph)
        with nullcontext() if static is None or torch.compiler.is_compiling() else static.turn:
            for given, chunk, proposals in chunks:
                outcome = Pipeline(self, chunk).draw(self.load(given, chunk), proposals)
                write_outcome(outcome, out, chunk.rows)


def _split(
    device: torch.device,
    config: SamplerConfig,
    logits: Tensor,
    batch: Batch,
    draft_logits: Tensor | None,
) -> Iterator[tuple[Tensor, Chunk, Proposals | None]]:
    budget, proposals = _CHUNK_LOGITS_ON_CPU if device.type == "cpu" else _CHUNK_LOGITS, None
    for chunk in split_rows(batch, config, budget):
        if draft_logits is not None and batch.drafts is not None:
            owners, depths, tokens, judged = locate_drafts(batch.drafts, chunk.rows)
            drafted = draft_logits[owners, depths, : config.vocab_size].float()
            proposals = Proposals(drafted, tokens, judged)
        yield logits[chunk.rows, : config.vocab_size], chunk, proposals


def _counters(settings: RowSettings) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return settings.seed_low, settings.seed_high, settings.step, settings.sample_index


def _noise(settings: RowSettings, purpose: Purpose, vocab_size: int) -> Tensor:
    return token_noise(noise_keys(*_counters(settings), purpose), vocab_size, torch.float32)


def _coin(settings: RowSettings, purpose: Purpose) -> Tensor:
    return coin(*_counters(settings), purpose)


def _minus_log(uniforms: Tensor) -> Tensor:
    return -uniforms.log()


def _pick(scores: Tensor) -> Tensor:
    return first_highest(scores).long()
