"""Makes sure that the ranks were given the same things. If not, every one of them raises."""

import hashlib
from collections.abc import Mapping

import torch

from ..interface.batch import Batch
from ..interface.config import SamplerConfig
from ..interface.state import Integer, Uses
from .ranks import Ranks

_WORDS = 32  # whatever a rank has to say, its message has this length
_KEY_COLUMNS = [Integer.KEY_A_LOW, Integer.KEY_A_HIGH, Integer.KEY_B_LOW, Integer.KEY_B_HIGH]


def agree(
    ranks: Ranks, device: torch.device, facts: Mapping[str, object], own: int = 0
) -> list[int]:
    """Each rank's `own`. Raises `ValueError` if a fact differs, or another rank has refused.

    Facts travel as 32 bits of a hash, and none is printed unless it is an integer or a dtype.
    """
    digests = [
        int.from_bytes(hashlib.sha256(repr(item).encode()).digest()[:4], "little")
        for item in facts.items()
    ]
    refused, owns, *columns = ranks.tell([0, own, *digests], _WORDS, device)
    if any(refused):
        others = [rank for rank, flag in enumerate(refused) if flag]
        raise ValueError(f"rank {others[0]} refused its arguments, and its error says why")
    if differing := [
        f"{name} (here {value})" if isinstance(value, int | torch.dtype) else name
        for (name, value), column in zip(facts.items(), columns, strict=False)
        if len(set(column)) > 1
    ]:
        raise ValueError(f"the ranks were given different settings: {', '.join(differing)}")
    return owns


def refuse(ranks: Ranks, device: torch.device) -> None:
    """Stands for `agree` on a rank that is about to raise, so that the others do not wait."""
    ranks.tell([1], _WORDS, device)


def config_facts(config: SamplerConfig, device: torch.device) -> dict[str, object]:
    facts = dict(vars(config))
    if (watermark := config.watermark) is not None:
        marks = facts["watermark"] = dict(vars(watermark))
        if watermark.prf is not None:  # known by what it gives: its repr holds an address
            ids = torch.arange(watermark.context_width, device=device)[None]
            key = torch.ones(1, 2, dtype=torch.int32, device=device)
            marks["prf"] = watermark.prf(key, ids, torch.arange(8, device=device)[None]).tolist()
    return facts


def row_keys(batch: Batch) -> bytes:
    """The keys that mark the rows, which a table can rotate. Empty if they are not on the host."""
    if batch.state is None or batch.state.config.watermark is None or not batch.slots.is_cpu:
        return b""
    slots = batch.slots.numpy()
    inside = (slots >= 0) & (slots < len(batch.seed))
    integers = batch.state.integers.numpy()[slots * inside]
    marked = inside & (integers[:, Integer.USES] & Uses.WATERMARK.value != 0)
    return (integers[:, _KEY_COLUMNS] * marked[:, None]).tobytes()
