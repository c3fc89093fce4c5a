"""The `Sampler` protocol over one slice of the vocabulary on each rank."""

import time

import torch
import torch.distributed as dist
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.checks import check_integer
from ...interface.config import SamplerConfig
from ...interface.errors import BackendError
from ...interface.limits import MAX_LOGPROBS
from ...interface.result import SampleResult, Status
from ...interface.sampler import WarmupReport
from ...interface.tally import DIGITS, Tally, tally_with_torch
from ...interface.tensors import concrete_device
from ...registry.selection import accelerator
from .canvas import Canvas
from .kernels import Kernels
from .ranks import Ranks, Traffic
from .reports import Reporter
from .search import Search
from .shortlist import fits_shortlist
from .slices import Slice
from .step import Step

_REFUSED = frozenset({"masks", "processors", "rejection", "speculation"})


class VocabParallelSampler:
    """Draws the tokens of one device from a vocabulary that is split in the order of the ranks.

    Every rank of the group creates one and calls `sample` with the same batch, and gets the same
    result. The seeds are those of the group's first rank.

    Args:
        group: None is the default process group.
        columns: How many ids this rank stands for, counting any at or past `vocab_size`.
            The default is the even split that a `DTensor` makes of `vocab_size`.
        max_top_k: With a number, the ranks exchange that many candidates and search for no
            cut-off, which is much cheaper. A row that would need a search is then INVALID.
        backend: As in `create_sampler`.

    Raises `BackendError` for a feature that it lacks, and `ValueError` if the ranks disagree.
    """

    def __init__(
        self,
        device: str | torch.device,
        config: SamplerConfig,
        *,
        group: dist.ProcessGroup | None = None,
        columns: int | None = None,
        max_top_k: int | None = None,
        backend: str | None = None,
    ) -> None:
        if not isinstance(config, SamplerConfig):
            raise ValueError(f"config must be a SamplerConfig, not {type(config).__name__}")
        if refused := sorted(_REFUSED.intersection(config.features)):
            raise BackendError(f"vocabulary-parallel sampling lacks the features {refused}")
        if max_top_k is not None:
            max_top_k = check_integer("max_top_k", max_top_k, 1, MAX_LOGPROBS)
        self.device, self.config, self._max_top_k = concrete_device(device), config, max_top_k
        device, ranks = self.device, Ranks(group)
        setup = {**vars(config), "watermark": bool(config.watermark), "max_top_k": max_top_k}
        self._ranks = ranks
        self._own = Slice.agree(ranks, device, config.vocab_size, columns, str(setup))
        self._kernels = Kernels(device, config, max_top_k, backend)
        self._tally = accelerator("tally", device, backend) or tally_with_torch
        self._reporter = None
        if "logprobs" in config.features:
            self._reporter = Reporter(ranks, self._own, device, config, backend)
        self._canvases: dict[torch.dtype, tuple[Canvas, Canvas]] = {}
        ranks.traffic = Traffic()

    @property
    def traffic(self) -> Traffic:
        """What the latest call to `sample` exchanged."""
        return self._ranks.traffic

    def warmup(self) -> WarmupReport:
        """Compile all that the config can launch. It takes no collective."""
        start = time.perf_counter()
        variants = self._kernels.sampler.warmup().variants
        if self._reporter is not None:
            variants += self._reporter.sampler.warmup().variants
        if self._max_top_k is None:
            zero = torch.zeros(1, 1, device=self.device)
            bins = zero.new_zeros(1, DIGITS, dtype=torch.int64)
            for levels in (None, zero):
                self._tally(Tally(zero, levels, zero.int(), 0, bins))
        return WarmupReport(variants=variants, seconds=time.perf_counter() - start)

    @torch.no_grad()
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        """Draw from this rank's slice [rows, columns], or a `DTensor` sharded on the vocabulary.

        Columns past the slice are padding. Raises `RankError` if another rank is lost.
        """
        config, raw = self.config, self._own.of(logits, self._ranks)
        out = check_call(self, raw.new_empty(()).expand(len(raw), config.vocab_size), batch, out)
        self._ranks.traffic = Traffic()
        if not len(raw):
            return out
        canvas, finals = self._canvases_for(raw.dtype)
        step = Step(self._ranks, self._own, self._kernels, config, canvas, raw, batch)
        settings, options, invalid = step.settings, step.options, step.settings.invalid
        if self._max_top_k is None:
            entry = step.draw_by_search(Search(self._ranks, self._tally))
        else:
            entry = step.draw_by_shortlist()
            invalid = invalid | ~fits_shortlist(config, settings, options.reals, self._max_top_k)

        # The winner of a race is the winner among the winners of its parts.
        ids, winners, nans = (part.flatten(1) for part in self._ranks.gather(*entry))
        with finals.showing(ids, winners) as finalists:
            final = self._kernels.draw(finalists, step.batch, filtered=False)
        status = final.status.masked_fill(nans.any(1), Status.NAN)
        status.masked_fill_(invalid[:, 0], Status.INVALID)
        out.status.copy_(status.masked_fill_(settings.padding[:, 0], Status.OK))
        out.tokens.copy_(final.tokens.masked_fill(status != Status.OK, 0))
        if self._reporter is not None and out.logprobs is not None:
            assert options.logprobs is not None and options.named is not None
            wanted = options.logprobs.masked_fill(status[:, None] != Status.OK, -1)
            tokens = out.tokens[:, None]
            self._reporter.write(out.logprobs, *step.reported(), tokens, wanted, options.named)
        return out

    def _canvases_for(self, dtype: torch.dtype) -> tuple[Canvas, Canvas]:
        if dtype not in self._canvases:
            setup = self.config, self.device, dtype
            self._canvases[dtype] = Canvas(*setup), Canvas(*setup)
        return self._canvases[dtype]
