"""The dtypes and shapes of a `RequestState`, which kernels take on trust."""

from collections.abc import Collection

import torch

from .config import SamplerConfig
from .features import HISTORY_FEATURES, STATE_FEATURES
from .limits import GROUP, MAX_BREAKER_SEQUENCES, MAX_CLOSING, MAX_MATCH, MAX_SEQUENCE, MAX_SPARED
from .state import MAX_RAISED, SPILL, Integer, Real, RequestState
from .tensors import check_tensor, leading_size


def state_layout(config: SamplerConfig) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype and the shape of each tensor that the config's features need."""
    features = set(config.features)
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
        "closing": (["thinking_message"], (torch.int32, MAX_CLOSING)),
        "breaker_sequences": (
            ["dry_sequences"],
            (torch.int32, MAX_BREAKER_SEQUENCES, MAX_SEQUENCE),
        ),
        "spared": (["xtc_spared"], (torch.int32, MAX_SPARED)),
    }
    return {
        name: (dtype, (config.max_requests + 1, *shape))
        for name, (needed_by, (dtype, *shape)) in layouts.items()
        if features.intersection(needed_by)
    }


def check_state(state: RequestState) -> None:
    """Raise `ValueError` unless the state's tensors are those that its config calls for."""
    leading_size("state.reals", state.reals)
    for name, (dtype, shape) in state_layout(state.config).items():
        check_tensor(f"state.{name}", getattr(state, name), dtype, shape, state.reals.device)
