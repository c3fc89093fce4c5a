"""Each slot's plain settings, step and ticket: written on the host, and sent in bulk."""

import numpy as np
import torch
from torch import Tensor

from ..interface.config import SamplerConfig
from ..interface.params import SamplingParams, seed_words
from .seeds import fresh_seed_words
from .storage import upload

PAGE = 2048  # slots that are sent together, so that a huge table does not send them all

_Part = tuple[Tensor, np.ndarray]


class Settings:
    """The device sees nothing of an admission until `send`, which costs the same for one or many.

    Attributes:
        by_slot: Fields of `Batch`.
        steps: int64 [slots + 1], as in `Commit`. Only the device knows them.
        tickets: int64 [slots + 1].
        unsent: The pages with a request that the device does not know yet.
    """

    @torch.inference_mode(False)  # they are written in any mode
    def __init__(self, config: SamplerConfig, device: torch.device) -> None:
        slots, self._config = config.max_requests, config

        def mirrored(dtype: str, *shape: int) -> _Part:  # Gaudi has no int64 `zeros`
            there = torch.full(shape, 0, dtype=getattr(torch, dtype), device=device)
            return there, np.zeros(shape, dtype)

        self._reals, self._integers = mirrored("float32", 3, slots), mirrored("int32", 3, slots)
        self._seeds = mirrored("int32", slots, 2)
        # The ticket, and two terms that `send` applies: step = first + step * stays.
        self._arrivals = mirrored("int64", 3, slots + 1)
        self._arrivals[1][2] = 1
        self.tickets = self._arrivals[0][0]
        self.steps = mirrored("int64", slots + 1)[0]
        reals, integers = self._reals[0], self._integers[0]
        self.by_slot = {
            "temperature": reals[0],
            "top_p": reals[1],
            "min_p": reals[2],
            "top_k": integers[0],
            "sample_index": integers[1],
            "seed": self._seeds[0],
        }
        if "logprobs" in config.features:
            shape = slots, config.max_logprob_token_ids
            named = torch.full(shape, -1, dtype=torch.int32, device=device)
            self.by_slot |= {"logprobs": integers[2], "logprob_token_ids": named}
        self._naming: set[int] = set()  # the slots whose `logprob_token_ids` are not all -1
        self.unsent: set[int] = set()
        self._pages = [self._page(start) for start in range(0, slots, PAGE)]

    def _page(self, start: int) -> tuple[slice, list[Tensor]]:
        """Views are made once: each costs a good part of a copy."""
        own = slice(start, start + PAGE + (start + PAGE >= self._config.max_requests))
        arrivals = self._arrivals[0][:, own]
        targets = [self._reals[0][:, own], self._integers[0][:, own], self._seeds[0][own], arrivals]
        return own, [*targets, arrivals[1], arrivals[2], self.steps[own]]

    def write(self, slot: int, ticket: int, step: int, params: SamplingParams) -> None:
        named = params.logprob_token_ids
        if named or slot in self._naming:
            unused = [-1] * (self._config.max_logprob_token_ids - len(named))
            upload(self.by_slot["logprob_token_ids"][slot], np.array([*named, *unused], np.int32))
            (self._naming.add if named else self._naming.discard)(slot)
        top_k = min(params.top_k or 0, self._config.vocab_size)
        reported = (0 if named else -1) if params.logprobs is None else params.logprobs
        seed = params.seed
        words = fresh_seed_words(1, "cpu").tolist()[0] if seed is None else seed_words(seed)
        self._reals[1][:, slot] = params.temperature, params.top_p, params.min_p
        self._integers[1][:, slot] = top_k, params.sample_index, reported
        self._seeds[1][slot] = words
        self._arrivals[1][:, slot] = ticket, step, 0
        self.unsent.add(slot // PAGE)

    def send(self) -> None:
        for page in self.unsent:
            own, (*targets, first, stays, steps) = self._pages[page]
            arrivals = self._arrivals[1][:, own]
            values = self._reals[1][:, own], self._integers[1][:, own], self._seeds[1][own]
            for target, part in zip(targets, (*values, arrivals), strict=True):
                upload(target, part.copy())
            torch.addcmul(first, steps, stays, out=steps)
            arrivals[1], arrivals[2] = 0, 1
        self.unsent.clear()
