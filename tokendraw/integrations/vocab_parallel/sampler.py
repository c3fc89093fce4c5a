"""The `Sampler` protocol over one slice of the vocabulary on each rank."""

import time
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from ...backends.portable.slices import TorchSlice
from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.checks import check_integer
from ...interface.config import SamplerConfig
from ...interface.errors import BackendError
from ...interface.features import EDIT_FEATURES
from ...interface.keys import ID_BITS
from ...interface.limits import MAX_LOGPROBS
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.tensors import concrete_device
from ...registry.selection import select_backend
from .filters import apply_filters
from .ranks import Ranks, Traffic
from .routes import BySearch, ByShortlist, Route
from .slices import Slice

_REFUSED = frozenset({"masks", "processors", "rejection", "speculation", "vllm_logprobs"})
_SHIFTS = frozenset({"penalties", "bias", "dry"})
_BITS_IN_FLOAT32 = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}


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
        chosen = select_backend(device, config, backend=backend)
        create = TorchSlice if config.has_own_prf or chosen.slices is None else chosen.slices
        setup = {**vars(config), "watermark": bool(config.watermark), "max_top_k": max_top_k}
        setup["backend"] = chosen.name  # each has its own unit of mass
        self._ranks = ranks
        own = self._own = Slice.agree(ranks, device, config.vocab_size, columns, str(setup))
        self._edited = self._reported = create(device, config, own.start, own.stop)
        features = set(config.features)
        if "logprobs" in features and config.logprobs_mode == "raw" and features & EDIT_FEATURES:
            unedited = replace(config, features=features & {"logprobs", "entropy"}, watermark=None)
            self._reported = create(device, unedited, own.start, own.stop)
        ranks.traffic = Traffic()

    @property
    def traffic(self) -> Traffic:
        """What the latest call to `sample` exchanged."""
        return self._ranks.traffic

    def warmup(self) -> WarmupReport:
        """Compile all that the config can launch. It takes no collective."""
        start = time.perf_counter()
        variants = self._edited.warmup()
        if self._reported is not self._edited:
            variants += self._reported.warmup()
        return WarmupReport(variants=variants, seconds=time.perf_counter() - start)

    @torch.no_grad()
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        """Draw from this rank's slice [rows, columns], or a `DTensor` sharded on the vocabulary.

        Columns past the slice are padding. Raises `RankError` if another rank is lost.
        """
        config, ranks, operations = self.config, self._ranks, self._edited
        logits = self._own.of(logits, ranks)
        stand_in = logits.new_empty(()).expand(len(logits), config.vocab_size)
        out = check_call(self, stand_in, batch, out)
        ranks.traffic = Traffic()
        if not len(logits):
            return out
        operations.scan(logits, batch)
        lists = ranks.gather(operations.likeliest(self._max_top_k or 1))
        support = operations.join(lists, out.status)
        route: Route = ByShortlist(operations, support)
        if self._max_top_k is None:
            bits = _BITS_IN_FLOAT32[logits.dtype] if _SHIFTS.isdisjoint(config.features) else 32
            route = BySearch(operations, support, ranks, bits)
        apply_filters(route, config, batch)

        # The winner of a race is the winner among the winners of its parts.
        winners = operations.race(support.window)
        ranks.keep_highest(winners)
        torch.bitwise_and(winners.bitwise_not_(), ID_BITS, out=out.tokens)
        if out.logprobs is not None:
            if self._reported is not operations:
                self._reported.scan(logits, batch)
            window = support.window if config.logprobs_mode == "processed" else None
            self._reported.report(ranks.gather(self._reported.describe(out, window)), out)
            ranks.add(out.logprobs.rank)
        return out
