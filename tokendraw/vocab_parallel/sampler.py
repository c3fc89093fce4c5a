"""The `Sampler` protocol over one slice of the vocabulary on each rank."""

import threading
import time
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..interface.batch import Batch
from ..interface.call import admit_call, outside_graph
from ..interface.checks import check_integer
from ..interface.config import SamplerConfig
from ..interface.errors import BackendError
from ..interface.features import EDIT_FEATURES, EXTENSIONS, FEATURES
from ..interface.keys import ID_BITS
from ..interface.limits import MAX_COUNTER, MAX_LOGPROBS
from ..interface.result import SampleResult, writing_to
from ..interface.sampler import WarmupReport
from ..interface.slices import KeyedSlice
from ..interface.tensors import concrete_device
from ..registry.operations import find_slices
from ..registry.selection import select_backend
from .agreement import agree, config_facts, refuse, row_keys
from .filters import apply_filters, check_order
from .ranks import RankError, Ranks, Traffic
from .routes import BySearch, ByShortlist, Route
from .slices import Slice

_HANDLED = frozenset(
    {"penalties", "bias", "constraints", "grammar", "forcing", "dry", "filters", "orders"}
    | {"thinking_message", "dry_sequences", "xtc_spared", "logprobs", "entropy", "watermark"}
)
_REFUSED = frozenset({*FEATURES, *EXTENSIONS} - _HANDLED)
_HOST = torch.device("cpu")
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
        check_ranks: Before each draw, compare the ranks' rows, dtypes and keys in one more small
            collective on the host. A group that takes no CPU tensors, as NCCL alone, cannot.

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
        check_ranks: bool = True,
    ) -> None:
        device = self.device = concrete_device(device)
        try:
            _check_config(config)
            if max_top_k is not None:
                max_top_k = check_integer("max_top_k", max_top_k, 1, MAX_LOGPROBS)
            if columns is not None:
                columns = check_integer("columns", columns, 0, MAX_COUNTER)
            chosen = select_backend(device, config, backend=backend)
            facts = config_facts(config, device)
        except (ValueError, BackendError):
            if dist.is_initialized() and dist.get_rank(group) >= 0:
                refuse(Ranks(group), device)
            raise
        self.config, self._max_top_k = config, max_top_k
        ranks = self._ranks = Ranks(group)
        # Each backend has its own unit of mass.
        facts |= {"max_top_k": max_top_k, "backend": chosen.name, "check_ranks": bool(check_ranks)}
        even = -(-config.vocab_size // ranks.count)
        widths = agree(ranks, device, facts, even if columns is None else columns)
        own = self._own = Slice.among(widths, ranks.own, config.vocab_size)
        self._compares = check_ranks and ranks.count > 1 and ranks.reach_the_host
        self._turn, self._midway = threading.Lock(), False
        create = find_slices(chosen, config)
        self._edited = self._reported = create(device, config, own.start, own.stop)
        features = set(config.features)
        if "xtc_spared" in features and not isinstance(self._edited, KeyedSlice):
            raise BackendError(
                f"the slices of {chosen.name} have no keys_of, which xtc_spared needs"
            )
        if "logprobs" in features and config.logprobs_mode == "raw" and features & EDIT_FEATURES:
            unedited = replace(config, features=features & {"logprobs", "entropy"}, watermark=None)
            self._reported = create(device, unedited, own.start, own.stop)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_turn"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_compares": False, "_midway": False} | state, _turn=threading.Lock())

    def __copy__(self) -> "VocabParallelSampler":
        return deepcopy(self, {id(self.config): self.config})  # with scratch memory of its own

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
        if torch.compiler.is_dynamo_compiling():
            return outside_graph(self.sample, logits, batch, out=out)
        if self._turn.locked():  # waiting could put two calls in another order on each rank
            raise RuntimeError("another thread is in this sampler; give each its own, and a group")
        with self._turn:
            if self._midway:
                raise RankError("a call was cut short on this rank; make a new group and sampler")
            logits, batch, out = self._admit(logits, batch, out)
            self._ranks.traffic = Traffic()
            if len(logits):
                self._midway = self._ranks.count > 1
                with writing_to(out):
                    self._draw(logits.detach(), batch, out)
                self._midway = False
        return out

    def _admit(
        self, logits: Tensor, batch: Batch, out: SampleResult | None
    ) -> tuple[Tensor, Batch, SampleResult]:
        ranks, own = self._ranks, self._own
        try:
            logits, _, batch, out = admit_call(self, own.of(logits, ranks), batch, out, own.width)
        except ValueError:
            if self._compares:
                refuse(ranks, _HOST)
            raise
        if self._compares:
            facts = {"rows": len(logits), "dtype": logits.dtype, "watermark keys": row_keys(batch)}
            agree(ranks, _HOST, facts)
        return logits, batch, out

    def _draw(self, logits: Tensor, batch: Batch, out: SampleResult) -> None:
        config, ranks, operations = self.config, self._ranks, self._edited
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


def _check_config(config: SamplerConfig) -> None:
    if not isinstance(config, SamplerConfig):
        raise ValueError(f"config must be a SamplerConfig, not {type(config).__name__}")
    if refused := sorted(_REFUSED.intersection(config.features)):
        raise BackendError(f"vocabulary-parallel sampling lacks the features {refused}")
    check_order(config.order)
