"""Lays out a table's tensors on the device."""

from dataclasses import fields

import torch
from torch import Tensor

from ..interface.admission import SlotTensors
from ..interface.batch import OPTIONAL_SETTINGS
from ..interface.config import SamplerConfig
from ..interface.state import RequestState
from ..interface.state_layout import state_layout


def settings_layout(config: SamplerConfig) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype and shape of each of the `SlotTensors` that the config needs."""
    slots = config.max_requests
    layout: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
        "steps": (torch.int64, (slots + 1,)),
        "tickets": (torch.int64, (slots + 1,)),
        "seed": (torch.int32, (slots, 2)),
        **{name: (dtype, (slots,)) for name, dtype in OPTIONAL_SETTINGS.items()},
    }
    if "logprobs" in config.features:
        layout["logprobs"] = torch.int32, (slots,)
        layout["logprob_token_ids"] = torch.int32, (slots, config.max_logprob_token_ids)
    return layout


@torch.inference_mode(False)  # they are written in any mode
def allocate_settings(config: SamplerConfig, device: torch.device) -> SlotTensors:
    """No two share memory, so that they mean the same after a pickle."""
    tensors = {
        name: torch.full(shape, 0, dtype=dtype, device=device)  # Gaudi has no int64 `zeros`
        for name, (dtype, shape) in settings_layout(config).items()
    }
    return SlotTensors(**tensors)


@torch.inference_mode(False)  # compiled code that reads the state is specialised on that
def allocate_state(config: SamplerConfig, device: torch.device) -> RequestState | None:
    """Room for the features that the config lists, or None if they need none."""
    tensors = {
        name: torch.zeros(shape, dtype=dtype, device=device)
        for name, (dtype, shape) in state_layout(config).items()
    }
    return RequestState(config=config, **tensors) if tensors else None


@torch.inference_mode()  # a table's tensors may have been copied under it
def copy_slot(steps: Tensor, state: RequestState | None, source: int, target: int) -> None:
    """`target` must have no counts and no bias."""
    steps[target].copy_(steps[source])
    # Backwards, so that even if this is cut short, no group holds values without its mark.
    for field in reversed(fields(state) if state else ()):
        if isinstance(tensor := getattr(state, field.name), Tensor):
            if tensor.dtype == torch.int16:  # Gaudi does not copy it; counts come in whole groups
                tensor = tensor.view(torch.int32)
            tensor[target].copy_(tensor[source])
