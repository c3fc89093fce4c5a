"""Buffers of fixed shapes, into which each call is copied so that no stage sees its sizes."""

import torch
from torch import Tensor

from ...interface.batch import PADDING_SLOT, Batch
from ...interface.config import SamplerConfig
from ...interface.drafts import Drafts
from ...interface.features import STATE_FEATURES
from ...interface.tensors import bucket
from .rejection import Proposals, locate_drafts

_CHUNK_LOGITS = 2**24
_LEAST_ROW_COST = 64  # the noise is computed for whole groups

Fields = tuple[tuple[str, Tensor], ...]  # of a `Batch`, by name


class _Optional:
    """The buffer of a field that may be None. A copy fills it either way: one graph does both."""

    def __init__(self, default: Tensor) -> None:
        self._default, self.buffer = default, default.clone()

    def load(self, given: Tensor | None, count: int) -> None:
        self.buffer[:count].copy_(self._default[:count] if given is None else given)


class Staging:
    """Holds a batch's settings, and up to `capacity` of its rows at a time."""

    @torch.inference_mode(False)  # the buffers are written in any mode
    def __init__(self, device: torch.device, config: SamplerConfig, row_cost: int) -> None:
        def filled(value: int, dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=dtype, device=device)

        features, self._vocab_size = config.features, config.vocab_size
        fitting = _CHUNK_LOGITS // bucket(max(row_cost, _LEAST_ROW_COST))
        rows = self.capacity = min(bucket(config.max_rows), fitting)
        # Configs of nearby sizes share their graphs, unless a table's state fixes the size.
        slots = config.max_requests
        slots = bucket(slots) if STATE_FEATURES.isdisjoint(features) else slots
        self._logits = filled(0, torch.float32, rows, config.vocab_size)
        self._slots = filled(PADDING_SLOT, torch.int64, rows)
        self._steps = filled(0, torch.int64, rows)
        self._seed = filled(0, torch.int32, slots, 2)
        by_slot = {
            "temperature": filled(1, torch.float32, slots),
            "top_k": filled(0, torch.int32, slots),
            "top_p": filled(1, torch.float32, slots),
            "min_p": filled(0, torch.float32, slots),
            "sample_index": filled(0, torch.int32, slots),
        }
        by_row = {}
        if "logprobs" in features:
            named = config.max_logprob_token_ids
            by_slot["logprobs"] = filled(config.max_logprobs, torch.int32, slots)
            by_slot["logprob_token_ids"] = filled(-1, torch.int32, slots, named)
        if "grammar" in features:
            by_row["grammar_mask"] = filled(-1, torch.int32, rows, -(-config.vocab_size // 32))
        if "forcing" in features:
            by_row["forced_tokens"] = filled(-1, torch.int64, rows)
        if "watermark" in features:
            by_row["watermark_skip"] = filled(0, torch.bool, rows)
        self._by_slot = {name: _Optional(default) for name, default in by_slot.items()}
        self._by_row = {name: _Optional(default) for name, default in by_row.items()}
        if "speculation" in features:
            self._drafts = filled(0, torch.int64, rows, config.max_drafts)
            self._depths = filled(0, torch.int64, rows)
        if "rejection" in features:
            self._proposals = Proposals(
                filled(0, torch.float32, rows, config.vocab_size),
                filled(0, torch.int64, rows, 1),
                filled(0, torch.bool, rows, 1),
            )

    def load_settings(self, batch: Batch) -> None:
        count = len(batch.seed)
        self._seed[:count].copy_(batch.seed if batch.seed.ndim == 2 else _halves(batch.seed))
        self._by_slot["temperature"].buffer.fill_(-1)  # slots past the batch's own are INVALID
        for name, field in self._by_slot.items():
            field.load(getattr(batch, name), count)

    def load_rows(self, logits: Tensor, batch: Batch, rows: slice) -> tuple[Tensor, Fields]:
        """Here and below, what is returned has padding rows up to the next bucket."""
        count = rows.stop - rows.start
        size = bucket(count)
        self._logits[:count].copy_(logits[rows, : self._vocab_size].float())
        self._slots.fill_(PADDING_SLOT)
        self._slots[:count].copy_(batch.slots[rows])
        self._steps[:count].copy_(batch.steps[rows])
        fields = [("slots", self._slots[:size]), ("steps", self._steps[:size])]
        for name, field in self._by_row.items():
            given = getattr(batch, name)
            if given is not None and given.ndim == 2:
                given = given[:, : field.buffer.shape[1]]
            field.load(None if given is None else given[rows], count)
            fields.append((name, field.buffer[:size]))
        fields += [(name, field.buffer) for name, field in self._by_slot.items()]
        return self._logits[:size], (*fields, ("seed", self._seed))

    def load_drafts(self, drafts: Drafts | None, rows: slice) -> tuple[Tensor, Tensor]:
        """The drafts of each row's request, and the row's depth among them."""
        count = rows.stop - rows.start
        self._depths.fill_(0)
        if drafts is not None:
            requests, width = drafts.tokens.shape
            owners = drafts.owners[rows].clamp(0, requests - 1)
            self._drafts[:count, :width].copy_(drafts.tokens.index_select(0, owners))
            self._depths[:count].copy_(drafts.depths[rows].clamp(0, width))
        return self._drafts[: bucket(count)], self._depths[: bucket(count)]

    def load_proposals(self, drafts: Drafts, draft_logits: Tensor, rows: slice) -> Proposals:
        count = rows.stop - rows.start
        owners, depths, tokens, judged = locate_drafts(drafts, rows)
        places = owners * draft_logits.shape[1] + depths
        logits = draft_logits.flatten(0, 1).index_select(0, places)[:, : self._vocab_size]
        for buffer, values in zip(self._proposals, (logits.float(), tokens, judged), strict=True):
            buffer[:count].copy_(values)
        return Proposals(*(buffer[: bucket(count)] for buffer in self._proposals))


def _halves(seed: Tensor) -> Tensor:
    """int64 seeds as int32 [slots, 2], with no cast that has to wrap."""
    quarters = []
    for _ in range(4):
        quarters.append((seed & 0xFFFF).int())
        seed = seed >> 16
    pairs = quarters[:2], quarters[2:]
    return torch.stack([((high ^ 0x8000) - 0x8000) * 0x10000 + low for low, high in pairs], 1)
