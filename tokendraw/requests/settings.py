"""Opens the tables that release 0.1.0 stored. Their pickles name this module and its class."""

from typing import Any

import numpy as np
import torch

from .batches import Changes
from .slots import Slots
from .storage import allocate_settings

_PLAIN_ROWS = ("temperature", "top_p", "min_p", "top_k", "sample_index", "logprobs")


class Settings:
    """Its `_host` is int32 [11, slots]. Two rows are one run of seeds, and `_PLAIN_ROWS` follow.

    Then come a step and a ticket that the device has yet to get, and 1 if there are none.
    """


@torch.inference_mode(False)
def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """What `RequestTable.__getstate__` gives, from the attributes of such a table."""
    config, old, old_slots = stored["config"], stored["_settings"], stored["_slots"]
    by_slot, host = (
        allocate_settings(config, old.steps.device),
        torch.from_numpy(np.array(old._host)),
    )
    by_slot.seed.copy_(host[:2].view(-1, 2))
    for name, words in zip(_PLAIN_ROWS, host[2:8], strict=True):
        if (target := getattr(by_slot, name)) is not None:
            target.copy_(words.view(target.dtype))
    if by_slot.logprob_token_ids is not None:
        by_slot.logprob_token_ids.copy_(old.by_slot["logprob_token_ids"])
    by_slot.steps[:-1] = host[8] + old.steps[:-1].cpu() * host[10]
    slots = Slots(config.max_requests)
    for slot, params in old_slots.requests.items():
        by_slot.tickets[slot] = ticket = slots.next_free()[1]
        slots.take(slot, params, ticket)
    kept = {name: stored[name] for name in ("config", "_state", "_watermark")}
    changes = Changes(config, by_slot.steps)
    return kept | dict(_backend=None, _slots=slots, _by_slot=by_slot, _changes=changes, records={})  # noqa: C408
