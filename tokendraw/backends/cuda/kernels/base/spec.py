"""What a kernel is compiled for. Everything else, settings and keys included, comes at run time."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from .....interface.features import HISTORY_FEATURES, LOGPROBS_MODES, STATE_FEATURES, LogprobsMode
from .....interface.limits import GROUP
from .....interface.orders import (
    DEFAULT_ORDER,
    EXTRA_FILTERS,
    Order,
    check_handled,
    names_of,
    precedes,
)
from .routes import Route

if TYPE_CHECKING:
    from .....interface.config import SamplerConfig

THREADS = 256
ALIGNED_GROUPS = 16  # a row's summaries start on 64 bytes, so that warps write whole sectors
_BULK_GROUPS = 49_152  # about one large tile for each program that a GPU holds
# The steps of `cutoffs.support`. "first" finds the highest token that typical-p has left.
STAGES = (
    "min_p",
    "top_k",
    "top_p",
    "typical_p",
    "first",
    "epsilon_cutoff",
    "eta_cutoff",
    "xtc",
    "total",
    "temperature",  # these two are steps only in the middle of a custom order
    "top_n_sigma",
)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A kernel's one compile-time argument. Code for a feature that is off is left out."""

    capacity: int = 0  # in groups; vocabularies that round up to the same one share kernels
    aligned: bool = False  # rows are contiguous and can be read 16 bytes at a time
    ragged: bool = False  # the last 16 bytes of such a row may run past the vocabulary
    sliced: bool = False  # a row has the logits of one run of ids, and -inf for the rest
    order: Order = DEFAULT_ORDER
    state: bool = False
    history: bool = False
    penalties: bool = False
    bias: bool = False
    constraints: bool = False
    thinking_message: bool = False
    bans: bool = False  # or forced tokens: whatever the prepare kernel rules out
    dry: bool = False
    dry_sequences: bool = False
    filters: bool = False
    xtc_spared: bool = False
    mode: str = ""  # of logprobs: the source, and then the rest of a `LogprobsMode`
    as_vllm: bool = False
    logits: bool = False
    entropy: bool = False
    masks: bool = False
    watermark: bool = False
    float64: bool = False
    speculation: bool = False
    rejection: bool = False
    ptx: bool = False  # inline PTX is used, and not its twins: see `switch`
    hopper: bool = False  # or later: it may prefetch, and start as the kernel before it ends
    closed: int = 0  # the `routes.SHORTCUTS` that no row may take
    traced: bool = False  # each row notes the routes that it takes
    tile: int = 128  # groups that a scan reads at a time
    span: int = 64  # groups that are reopened at a time

    @classmethod
    def of(cls, config: SamplerConfig) -> Spec:
        check_handled("cuda", config.order, STAGES)
        features = set(config.features)
        same = features & {field.name for field in fields(cls)}  # flags named after a feature
        mode = LOGPROBS_MODES[config.logprobs_mode] if "logprobs" in features else LogprobsMode("")
        return cls(
            capacity=-(-config.vocab_size // (THREADS * GROUP)) * THREADS,
            ragged=config.vocab_size % 8 != 0,
            order=config.order,
            tile=32 if "watermark" in features else 128,  # hashing wants more, smaller programs
            state=bool(features & STATE_FEATURES),
            history=bool(features & HISTORY_FEATURES),
            bans=bool(features & {"constraints", "grammar", "forcing"}),
            mode=mode.source,
            as_vllm=mode.as_vllm,
            logits=mode.logits,
            float64=config.watermark is not None and config.watermark.float64,
            **dict.fromkeys(same, True),  # type: ignore[arg-type]
        )

    @property
    def groups(self) -> int:
        """The length of a tensor with an entry for each group."""
        return 1 << (self.capacity - 1).bit_length()

    @property
    def featured(self) -> bool:
        """Whether the draw takes the arguments that only the optional features use."""
        return self.state or self.bans or self.logprobs or self.masks or self.rejection

    @property
    def bulk_tile(self) -> int:
        """A larger tile for aligned 16-bit logits in large batches, where that pays; or else 0."""
        if self.ragged or self.capacity == THREADS:
            return 0
        return 128 if self.watermark else 0 if self.featured else 256

    @property
    def bulk_rows(self) -> int:
        """The least batch that takes `bulk_tile`."""
        return 128 if self.watermark else -(-_BULK_GROUPS // self.capacity)

    @property
    def sparse_edits(self) -> bool:
        return self.penalties or self.bias or self.dry

    @property
    def edited(self) -> bool:
        return self.sparse_edits or self.bans

    @property
    def unedited(self) -> Spec:
        return replace(self, penalties=False, bias=False, dry=False, bans=False)

    @property
    def unbanned(self) -> Spec:
        return replace(self, bans=False)

    @property
    def late_edits(self) -> bool:
        """Whether any row can be drawn by `routes.late_edits`."""
        wanted = self.sparse_edits or self.raw
        return wanted and not self.masks and not self.closed & Route.LATE_EDITS

    @property
    def reported(self) -> Spec:
        """For reading the logits that logprobs are of."""
        return self.unedited if self.raw else self

    @property
    def prepared(self) -> bool:
        return self.bans or self.dry or self.watermark

    @property
    def logprobs(self) -> bool:
        return bool(self.mode)

    @property
    def raw(self) -> bool:
        return self.mode == "raw"

    @property
    def processed(self) -> bool:
        return self.mode == "processed"

    @property
    def exact_draws(self) -> bool:
        """Whether any row can need its exact support to be drawn at all."""
        forced = bool(self.closed & Route.PIVOTS)
        return self.filters or self.rejection or self.temperature_between or forced

    @property
    def needs_support(self) -> bool:
        """Whether any row can need its exact support."""
        return self.exact_draws or self.masks or self.processed

    @property
    def inline_race(self) -> bool:
        """Whether the code is small enough for a first race to be inlined."""
        return not (self.edited or self.needs_support)

    @property
    def moments(self) -> bool:
        return self.filters or self.entropy

    @property
    def custom_order(self) -> bool:
        return not isinstance(self.order, str)

    @property
    def _scaled(self) -> list[bool]:
        """For each filter that temperature can change, whether it comes after the temperature."""
        names = ["min_p", "top_p", *(EXTRA_FILTERS if self.filters else ())]
        return [precedes(self.order, "temperature", n) for n in names if n != "top_n_sigma"]

    @property
    def temperature_late(self) -> bool:
        """Whether the filters start out at a temperature of 1."""
        return not all(self._scaled)

    @property
    def temperature_between(self) -> bool:
        return self.temperature_late and any(self._scaled)

    @property
    def scaled_min_p(self) -> bool:
        return precedes(self.order, "temperature", "min_p")

    @property
    def scaled_top_p(self) -> bool:
        return precedes(self.order, "temperature", "top_p")

    @property
    def min_p_first(self) -> bool:
        """Whether top-p takes its share of what min-p leaves."""
        return precedes(self.order, "min_p", "top_p")

    @property
    def top_p_first(self) -> bool:
        """Whether top-p takes its share before top-k has cut anything."""
        return precedes(self.order, "top_p", "top_k")

    @property
    def sigma_late(self) -> bool:
        """Whether top-n-sigma follows another filter, so that the scan cannot measure for it."""
        names = [name for name in names_of(self.order) if name != "temperature"]
        return self.filters and names[0] != "top_n_sigma"

    @property
    def _steps(self) -> list[str]:
        wanted = {"temperature": self.temperature_between, "top_n_sigma": self.sigma_late}
        names = [name for name in names_of(self.order) if wanted.get(name, True)]
        names.insert(names.index("typical_p") + 1, "first")
        return [*names, "total"]

    @property
    def stage_count(self) -> int:
        return len(self._steps)

    @property
    def stages(self) -> int:
        """The order's `STAGES`, four bits each and the first one lowest."""
        return sum(STAGES.index(name) << 4 * place for place, name in enumerate(self._steps))
