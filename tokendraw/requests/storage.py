"""Lays out a table's tensors on the device."""

from collections.abc import Collection
from dataclasses import fields

import torch
from torch import Tensor

from ..interface.admission import SlotTensors
from ..interface.config import SamplerConfig
from ..interface.features import HISTORY_FEATURES, STATE_FEATURES
from ..interface.limits import GROUP, MAX_MATCH, MAX_SEQUENCE
from ..interface.state import MAX_RAISED, SPILL, Integer, Real, RequestState


@torch.inference_mode(False)  # they are written in any mode
def allocate_settings(config: SamplerConfig, device: torch.device) -> SlotTensors:
    """No two share memory, so that they mean the same after a pickle."""

    def filled(value: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=device)  # Gaudi: no int64 `zeros`

    slots, reports = config.max_requests, "logprobs" in config.features
    named = config.max_logprob_token_ids
    return SlotTensors(
        steps=filled(0, torch.int64, slots + 1),
        tickets=filled(0, torch.int64, slots + 1),
        seed=filled(0, torch.int32, slots, 2),
        temperature=filled(0, torch.float32, slots),
        top_p=filled(0, torch.float32, slots),
        min_p=filled(0, torch.float32, slots),
        top_k=filled(0, torch.int32, slots),
        sample_index=filled(0, torch.int32, slots),
        logprobs=filled(0, torch.int32, slots) if reports else None,
        logprob_token_ids=filled(-1, torch.int32, slots, named) if reports else None,
    )


@torch.inference_mode(False)  # compiled code that reads the state is specialised on that
def allocate_state(config: SamplerConfig, device: torch.device) -> RequestState | None:
    """Room for the features that the config lists, or None if they need none."""
    features = set(config.features)
    if not features & STATE_FEATURES:
        return None
    groups, positions = -(-config.vocab_size // GROUP), config.max_history + 1
    bitmask = (torch.int32, groups * 2)
    layouts: dict[str, tuple[Collection[str], tuple]] = {
        "reals": (STATE_FEATURES, (torch.float32, len(Real))),
        "integers": (STATE_FEATURES, (torch.int32, len(Integer))),
        "history": (HISTORY_FEATURES, (torch.int32, positions)),
        "counts": (["penalties"], (torch.int16, groups * GROUP)),
        "counted": (["penalties"], (torch.int8, groups)),
        # A count spills or borrows at most once in SPILL changes, and a token makes two changes.
        "spills": (["penalties"], (torch.int32, 2 * positions // SPILL + 2, 2)),
        "last_in_prompt": (["penalties"], (torch.int8, positions)),
        "bias": (["bias"], (torch.float32, groups * GROUP)),
        "biased": (["bias"], (torch.int8, groups)),
        "raised": (["bias"], (torch.int32, MAX_RAISED)),
        "banned": (["constraints"], bitmask),
        "stops": (["constraints"], bitmask),
        "sequences": (["constraints"], (torch.int32, config.max_banned_sequences, MAX_SEQUENCE)),
        "markers": (["constraints"], (torch.int32, 2, MAX_SEQUENCE)),
        "breakers": (["dry"], bitmask),
        "dry_penalties": (["dry"], (torch.float32, MAX_MATCH + 1)),
    }
    tensors = {
        name: torch.zeros(config.max_requests + 1, *shape, dtype=dtype, device=device)
        for name, (needed_by, (dtype, *shape)) in layouts.items()
        if features.intersection(needed_by)
    }
    return RequestState(config=config, **tensors)


def copy_slot(state: RequestState, source: int, target: int) -> None:
    """`target` must have no counts and no bias."""
    # Backwards, so that even if this is cut short, no group holds values without its mark.
    for field in reversed(fields(state)):
        if isinstance(tensor := getattr(state, field.name), Tensor):
            if tensor.dtype == torch.int16:  # Gaudi does not copy it; counts come in whole groups
                tensor = tensor.view(torch.int32)
            tensor[target].copy_(tensor[source])
