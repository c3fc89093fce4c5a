"""Mirrors the V2 runner's requests in a `RequestTable`, slot for slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import Batch, RequestTable, SamplerConfig, SampleResult, SamplingParams, VerifyResult
from ...requests.records import reads_history

_ENDLESS = 2**31


class Arrival(NamedTuple):
    """A request as the runner admits it."""

    params: Any  # vLLM's `SamplingParams`
    seed: int  # vLLM's choice, if the request has none
    tokens: Sequence[int]  # the prompt, and the output so far if it was preempted
    prompt_length: int
    thinking: dict[str, Any]  # tokendraw's settings for its thinking budget


@dataclass
class Needs:
    """What the requests of one batch ask for."""

    featured: bool  # any edit or logprob
    has_history: bool
    logprobs: int  # the longest list, or -1
    lengths: tuple[np.ndarray, np.ndarray] | None  # where a request is only ours for a time
    commit: tuple[Any, Batch, Tensor] | None = None  # what it was made for, and OK statuses


class Requests:
    """Every slot always holds a request, so the one that is freed for a newcomer is its own."""

    def __init__(self, config: SamplerConfig, device: torch.device, lookahead: int) -> None:
        """`lookahead` is the most by which the host's view of a length may pass the device's."""
        self._config, self._lookahead, slots = config, lookahead, config.max_requests
        self._table, self._idle = RequestTable(config, device), SamplingParams(seed=0)
        for _ in range(slots):
            self._table.add(self._idle)
        self.settings = self._table.batch([0])  # its tensors by slot stay the table's
        self._featured, self._has_history = np.zeros((2, slots), np.bool_)
        self._logprobs = np.full(slots, -1)
        self._shortest, self._longest = np.zeros(slots, np.int64), np.full(slots, _ENDLESS)
        self._drafts = torch.zeros(slots * config.max_drafts, dtype=torch.int64, device=device)
        self._statuses = torch.zeros(slots, dtype=torch.int32, device=device)
        self._no_rows = SampleResult.empty(0, device)  # a commit does not read a result's rows
        self._latest: tuple[bytes, Needs] | None = None

    def add(self, slot: int, arrival: Arrival | None) -> None:
        """None, or a request that does not fit the table, is left to vLLM."""
        self._latest = None
        self._table.remove(slot)
        if arrival is None or not self._admit(slot, arrival):
            self._table.add(self._idle)
            self._has_history[slot], self._shortest[slot] = False, _ENDLESS

    def send(self) -> None:
        self._table.batch([0])

    def needs(self, slots: np.ndarray) -> Needs:
        key = slots.tobytes()
        if self._latest is None or self._latest[0] != key:
            shortest, longest = self._shortest[slots], self._longest[slots]
            limited = shortest.any() or longest.min() < _ENDLESS
            needs = Needs(
                featured=bool(self._featured[slots].any()),
                has_history=bool(self._has_history[slots].any()),
                logprobs=int(self._logprobs[slots].max()),
                lengths=(shortest, longest) if limited else None,
            )
            self._latest = key, needs
        return self._latest[1]

    def commit(self, needs: Needs, slots: np.ndarray, tokens: Tensor, counts: Tensor) -> None:
        """Append what vLLM will append. A slot is -1 where a prefill is unfinished."""
        requests, width = tokens.shape
        key, verified = (slots.tobytes(), width), width > 1
        if needs.commit is None or needs.commit[0] != key:
            drafts = self._drafts[: requests * (width - 1)].view(requests, -1) if verified else None
            needs.commit = key, self._table.batch(slots, drafts=drafts), self._statuses[:requests]
        _, batch, status = needs.commit  # vLLM goes on after a failed row, with its token 0
        if verified:
            result = VerifyResult(tokens=tokens, counts=counts, status=status, rows=self._no_rows)
            self._table.commit(batch, result)
        else:
            self._table.commit(batch, SampleResult(tokens=tokens.view(-1), status=status))

    def _admit(self, slot: int, arrival: Arrival) -> bool:
        config, given, tokens = self._config, arrival.params, arrival.tokens
        try:
            params = translate(arrival)
            features, has_history = params.features(), reads_history(params, None)
            if not has_history and not params.min_tokens:
                tokens = ()
            elif min(tokens, default=0) < 0:  # a placeholder, which counts as a position
                tokens = [token if token >= 0 else config.vocab_size for token in tokens]
            prompt, output = tokens[: arrival.prompt_length], tokens[arrival.prompt_length :]
            if _starts_a_bad_word(prompt, params):
                return False
            self._table.add(params, prompt, output)
        except ValueError:
            return False
        self._featured[slot], self._has_history[slot] = bool(features), has_history
        listed = -1 if params.logprobs is None else params.logprobs
        self._logprobs[slot] = len(params.logprob_token_ids) or listed
        outgrows = has_history and len(prompt) + (given.max_tokens or _ENDLESS) > config.max_history
        self._longest[slot] = config.max_history if outgrows else _ENDLESS
        # vLLM lets a grammar win over `min_tokens`, and has already put it into the logits.
        contested = params.min_tokens and given.structured_outputs is not None
        self._shortest[slot] = len(prompt) + params.min_tokens + self._lookahead if contested else 0
        return True


def translate(arrival: Arrival) -> SamplingParams:
    """Raises `ValueError` for a value that tokendraw has no equal of, such as all logprobs."""
    given, named = arrival.params, arrival.params.logprob_token_ids
    stops = given.all_stop_token_ids if given.min_tokens else None
    return SamplingParams(
        temperature=given.temperature,
        top_k=given.top_k,
        top_p=given.top_p,
        min_p=given.min_p,
        seed=arrival.seed,
        repetition_penalty=given.repetition_penalty,
        frequency_penalty=given.frequency_penalty,
        presence_penalty=given.presence_penalty,
        logit_bias=given.logit_bias or None,
        allowed_token_ids=given.allowed_token_ids or None,
        banned_sequences=given.bad_words_token_ids or (),
        min_tokens=given.min_tokens if stops else 0,
        stop_token_ids=stops or (),
        logprobs=None if named else given.logprobs,  # named ids take the likeliest tokens' place
        logprob_token_ids=named or (),
        **arrival.thinking,
    )


def _starts_a_bad_word(prompt: Sequence[int], params: SamplingParams) -> bool:
    """vLLM looks for bad words in the output alone, and tokendraw in the prompt too."""
    return any(
        list(prompt[-length:]) == list(word[:length])
        for word in params.banned_sequences
        for length in range(1, len(word))
    )
