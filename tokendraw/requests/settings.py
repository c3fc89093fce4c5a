"""Each slot's plain settings, step and ticket: written on the host, and sent in bulk."""

import numpy as np
import torch

from ..interface.config import SamplerConfig
from ..interface.params import SamplingParams, seed_words
from .seeds import fresh_seed_words
from .storage import upload

PAGE = 1024  # columns that are sent together, so that a huge table does not send them all

# The rows of one int32 buffer, which has a column for each slot.
_SEEDS = slice(0, 2)  # not by column: they are read as one run of pairs
_REALS = slice(2, 5)  # the bits of temperature, top_p and min_p
_INTEGERS = slice(5, 11)  # top_k, sample_index, logprobs, and then the next three
_ARRIVAL, _STAYS = slice(8, 10), 10  # step and ticket become `arrival + themselves * stays`
_ROWS = 11


class Settings:
    """The device sees nothing of an admission until `send`, which costs the same for one or many.

    Attributes:
        by_slot: Fields of `Batch`.
        steps: int64 [slots + 1], as in `Commit`. Only the device knows them.
        tickets: int64 [slots + 1].
        unsent: The pages that differ on the device.
    """

    @torch.inference_mode(False)  # they are written in any mode
    def __init__(self, config: SamplerConfig, device: torch.device) -> None:
        def filled(value: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.full(shape, value, dtype=dtype, device=device)  # Gaudi: no int64 `zeros`

        slots, self._config = config.max_requests, config
        self._host = np.zeros((_ROWS, slots), np.int32)
        self._host[_STAYS] = 1
        words, progress = filled(0, torch.int32, _ROWS, slots), filled(0, torch.int64, 2, slots + 1)
        self.steps, self.tickets = progress[0], progress[1]
        reals, integers = words[_REALS].view(torch.float32), words[_INTEGERS]
        self.by_slot = {
            "seed": words[_SEEDS].view(slots, 2),
            "temperature": reals[0],
            "top_p": reals[1],
            "min_p": reals[2],
            "top_k": integers[0],
            "sample_index": integers[1],
        }
        if "logprobs" in config.features:
            named = filled(-1, torch.int32, slots, config.max_logprob_token_ids)
            self.by_slot |= {"logprobs": integers[2], "logprob_token_ids": named}
        self._naming: set[int] = set()  # the slots whose `logprob_token_ids` are not all -1
        self.unsent: set[int] = set()
        self._pages = [  # views are made once: each costs a good part of a copy
            (own, words[:, own], words[_ARRIVAL, own], words[_STAYS, own], progress[:, own])
            for own in (slice(start, min(start + PAGE, slots)) for start in range(0, slots, PAGE))
        ]

    def write(self, slot: int, ticket: int, step: int, params: SamplingParams) -> None:
        named = params.logprob_token_ids
        if named or slot in self._naming:
            unused = [-1] * (self._config.max_logprob_token_ids - len(named))
            upload(self.by_slot["logprob_token_ids"][slot], np.array([*named, *unused], np.int32))
            (self._naming.add if named else self._naming.discard)(slot)
        host, seed = self._host, params.seed
        top_k = min(params.top_k or 0, self._config.vocab_size)
        reported = (0 if named else -1) if params.logprobs is None else params.logprobs
        host[_INTEGERS, slot] = top_k, params.sample_index, reported, step, ticket, 0
        host.view(np.float32)[_REALS, slot] = params.temperature, params.top_p, params.min_p
        self.unsent.add(slot // PAGE)
        halves = fresh_seed_words(1, "cpu").tolist()[0] if seed is None else seed_words(seed)
        for place, half in enumerate(halves, 2 * slot):
            row, column = divmod(place, self._config.max_requests)
            host[row, column] = half
            self.unsent.add(column // PAGE)

    def send(self) -> None:
        for page in self.unsent:
            own, words, arrival, stays, progress = self._pages[page]
            upload(words, self._host[:, own].copy())
            torch.addcmul(arrival, progress, stays, out=progress)
            self._host[_ARRIVAL, own], self._host[_STAYS, own] = 0, 1
        self.unsent.clear()
