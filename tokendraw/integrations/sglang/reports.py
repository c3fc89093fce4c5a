"""Puts logprobs and sampling masks into SGLang's records."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.logprob_processor import LogprobResult, _drop_token_id_rows
from sglang.srt.layers.sampler import _SamplingMaskCapture
from sglang.srt.utils.device import async_h2d
from torch import Tensor

from ... import Logprobs, SamplingMasks

_LOWEST = torch.finfo(torch.float32).min  # SGLang reports no -inf


def named_ids(token_ids_logprobs: list[Any]) -> list[list[int]]:
    """The ids whose logprobs each row wants; or no rows at all, if none wants any."""
    if all(ids is None for ids in token_ids_logprobs):
        return []
    return [ids or [] for ids in _drop_token_id_rows(token_ids_logprobs)]


def id_table(named: Sequence[list[int]], width: int, device: torch.device) -> Tensor:
    """Each row's ids, as `Batch.logprob_token_ids`."""
    longest = max(map(len, named))
    padded = [[*ids, *[-1] * (longest - len(ids))] for ids in named]
    table = async_h2d(padded, dtype=torch.int32, device=device)
    return torch.nn.functional.pad(table, (0, width - longest), value=-1)


def logprobs_record(
    found: Logprobs, logits: Tensor, counts: Sequence[int], named: Sequence[list[int]]
) -> Any:
    """`counts` and `named` say, for each row, how many of the likeliest and which ids it wants."""
    record = LogprobResult(token_logprobs=found.chosen)
    if most := max(counts):
        top, ids = found.top[:, :most].clamp(min=_LOWEST), found.top_ids[:, :most]
        # SGLang's lists are always full. Where ours end early, so do this ranking's finite logits.
        ids = ids.where(ids >= 0, logits[:, :most].argsort(stable=True, descending=True))
        record.top_logprobs_val, record.top_logprobs_idx = _cut(top, counts), _cut(ids, counts)
    if named:
        rows = zip(found.named.clamp(min=_LOWEST), named, strict=True)
        record.token_ids_logprobs_idx = named
        record.token_ids_logprobs_val = [row[: len(ids)] for row, ids in rows]
    return record


def _cut(table: Tensor, counts: Sequence[int]) -> Tensor | list[Tensor]:
    if min(counts) == table.shape[1]:
        return table
    return [row[:count] for row, count in zip(table, counts, strict=True)]


def mask_capture(masks: SamplingMasks, logits: Tensor, info: Any) -> Any:
    """The supports of the rows that want one, likeliest first. None is larger than its top-k."""
    rows = info.sampling_mask_batch_indices
    ids = masks.token_ids[rows, : max(info.sampling_mask_top_ks)]
    kept = logits[rows[:, None], ids].masked_fill_(ids < 0, -math.inf)
    kept, order = kept.sort(stable=True, descending=True)
    weights = (kept / info.temperatures[rows]).softmax(1)
    return _SamplingMaskCapture(
        weights=weights, token_ids=ids.gather(1, order), selected_weight=None, batch_rows=rows
    )
