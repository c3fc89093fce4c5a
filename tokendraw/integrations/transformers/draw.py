"""The last logits processor of a decoding loop, which draws the token."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ... import (
    RequestTable,
    SamplerConfig,
    SampleResult,
    SamplingParams,
    Verifier,
    VerifyResult,
    create_sampler,
)
from ...interface.limits import MAX_DRAFTS, MAX_HISTORY
from ..deferring import pending
from ..screening import KeptHead

_CHANGE_VALUES = ("bias", "penalties", "dry")
_LEAST_REQUESTS, _LEAST_HISTORY = 8, 4096


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What one decoding loop draws.

    Attributes:
        added: The call's settings that transformers does not have.
        rows: Given the count of rows, each one's seed and sample index.
        real: bool [rows, positions]: the prompts' real tokens. The loop's ids are the last `width`.
        config: The loop's `GenerationConfig`.
    """

    params: SamplingParams
    added: dict[str, Any]
    rows: Callable[[int], list[tuple[int | None, int]]]
    real: np.ndarray
    width: int
    config: Any
    backend: str | None
    verifies: bool = False

    @property
    def reports_scores(self) -> bool:
        return bool(self.config.output_scores and self.config.return_dict_in_generate)

    @property
    def shows_logits(self) -> bool:
        config = self.config
        return self.reports_scores or bool(config.output_logits and config.return_dict_in_generate)


class _Requests:
    """A sampler and its table, made for the first scores' shape and device."""

    def __init__(self, plan: Plan, input_ids: Tensor, scores: Tensor) -> None:
        config = _sampler_config(plan, scores)
        self._sampler = create_sampler(scores.device, config, backend=plan.backend)
        self._table = RequestTable(config, scores.device, backend=plan.backend)
        rows = plan.rows(len(scores))
        first = plan.params.sample_index
        requests = [replace(plan.params, seed=seed, sample_index=first + i) for seed, i in rows]
        real = np.broadcast_to(plan.real, (len(scores), plan.real.shape[1]))
        ids = np.zeros(real.shape, np.int64)  # with no feature, only the length counts
        if plan.params.features():
            ids[:] = config.vocab_size  # a placeholder, for positions that came as embeddings
            known = min(plan.width, real.shape[1])
            ids[:, real.shape[1] - known :] = input_ids[:, plan.width - known : plan.width].cpu()
        prompts = [row[mask] for row, mask in zip(ids, real, strict=True)]
        slots = [self._table.add(*pair) for pair in zip(requests, prompts, strict=True)]
        self._slots, self._batch = slots, self._table.batch(slots)

    def next(self, scores: Tensor, head: KeptHead | None) -> SampleResult:
        sample = partial(head.sample, self._sampler) if head else self._sampler.sample
        result = sample(scores, self._batch)
        self._table.commit(self._batch, result)
        return result

    def ahead(self, scores: Tensor, drafts: Tensor) -> SampleResult:
        """The draw that would follow `drafts`. It leaves no trace."""
        if count := drafts.shape[1]:
            return self._sampler.sample(
                scores, self._table.batch(self._slots, drafts=drafts, ahead=count)
            )
        return self._sampler.sample(scores, self._batch)

    def verify(self, scores: Tensor, drafts: Tensor) -> VerifyResult:
        batch = self._table.batch(self._slots, drafts=drafts)
        result = cast(Verifier, self._sampler).verify(scores, batch)
        self._table.commit(batch, result)
        return result


def _sampler_config(plan: Plan, scores: Tensor) -> SamplerConfig:
    params, added = plan.params, plan.added
    masks = "mask_width" in added or (plan.reports_scores and params.temperature > 0)
    features = [*params.features(), *["masks"] * masks, *["entropy"] * ("entropy" in added)]
    features += ["speculation"] * plan.verifies
    # The orders differ in these two alone, and not every backend has a second order.
    order = "transformers" if params.min_p > 0 and params.top_p < 1 else "vllm"
    new_tokens = (plan.config.max_length or MAX_HISTORY) - plan.width
    rows, history, dtypes = len(scores), plan.real.shape[1] + max(new_tokens, 0) + 1, [scores.dtype]
    if trace := pending(scores):  # round sizes, so that later calls can use the same head
        rows, history = _rounded(rows, _LEAST_REQUESTS), _rounded(history, _LEAST_HISTORY)
        dtypes = [trace.dtype]
    return SamplerConfig(
        vocab_size=scores.shape[1],
        max_requests=rows,
        dtypes=dtypes,
        features=features,
        order=added.get("order", order),
        max_history=min(history, MAX_HISTORY),
        max_banned_sequences=len(params.banned_sequences) or 1,
        logprobs_mode=added.get("logprobs_mode", "raw"),
        max_logprobs=params.logprobs or 0,
        max_logprob_token_ids=len(params.logprob_token_ids),
        mask_width=added.get("mask_width", 0),
        watermark=added.get("watermark"),
        max_drafts=MAX_DRAFTS,
    )


def _rounded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


class _Drawn(NamedTuple):
    result: SampleResult
    scores: Tensor | None  # those that it was drawn from, if the loop keeps scores


class Draw:
    """Returns scores in which the drawn token alone is finite, so the loop's argmax takes it.

    Attributes:
        results: Of each position that the loop has kept, if the call asks for logprobs or masks.
        head: For scores that are deferred.
    """

    def __init__(self, plan: Plan, *, keeps: bool, streams: bool) -> None:
        self.plan, self._keeps, self._streams = plan, keeps, streams
        self.results: list[SampleResult] = []
        self.head: KeptHead | None = None
        self._requests: _Requests | None = None
        self._pending: dict[int, _Drawn] = {}  # by the count of ids before the token
        self._failures: SampleResult | None = None
        if plan.reports_scores:
            _check_scores_can_be_shown(plan.params)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        result = self._requests_for(input_ids, scores).next(scores, self.head)
        self._hold(input_ids.shape[1], result, scores)
        banned = torch.full(scores.shape, -math.inf, dtype=scores.dtype, device=scores.device)
        return banned.scatter_(1, result.tokens[:, None], 0)

    def settle(self, length: int, stored: tuple[Tensor, ...] | None) -> None:
        """The loop now has `length` ids. Write the real scores over those that it has `stored`."""
        for position, (result, shown) in self._pending.items():
            if position < length:
                if shown is not None and stored:
                    stored[position - length].copy_(shown)
                if self._keeps:
                    self.results.append(result)
                self._note_failures(result)
        self._pending.clear()

    def check(self) -> None:
        """Raise `SamplingError` for the rows that have failed so far. It waits for the device."""
        self.settle(self.plan.config.max_length or MAX_HISTORY, None)  # for a loop with no rules
        if self._failures is not None:
            self._failures.check()

    def _requests_for(self, input_ids: Tensor, scores: Tensor) -> _Requests:
        self._requests = self._requests or _Requests(self.plan, input_ids, scores)
        return self._requests

    def _hold(self, position: int, result: SampleResult, scores: Tensor) -> None:
        """Keep a draw until the loop tells whether it has kept the token."""
        shown = self._drawn_from(scores, result) if self.plan.reports_scores else None
        self._pending[position] = _Drawn(result, shown)

    def _note_failures(self, result: SampleResult) -> None:
        if self._streams or _is_on_host(result.status):
            result.check()
        elif self._failures is None:
            self._failures = SampleResult(tokens=result.tokens, status=result.status.clone())
        else:  # keep each row's first
            first = self._failures.status
            first.copy_(first.where(first != 0, result.status))

    def _drawn_from(self, scores: Tensor, result: SampleResult) -> Tensor:
        if self.plan.params.temperature > 0:
            assert result.masks is not None
            scores = scores.masked_fill(~result.masks.to_dense(), -math.inf)
            scores = scores / self.plan.params.temperature
        # A copy either way: under drafts, the loop writes our answer over what it gave us.
        return scores.log_softmax(1) if self.plan.config.renormalize_logits else scores.clone()


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def _check_scores_can_be_shown(params: SamplingParams) -> None:
    """A sampler gives back the support, and not the logits after its edits."""
    hidden = _CHANGE_VALUES if params.temperature > 0 else (*_CHANGE_VALUES, "constraints")
    for feature, name in params.features().items():
        if feature in hidden:
            raise ValueError(
                f"the scores cannot show {name}; in place of output_scores, "
                'pass logprobs=n and logprobs_mode="processed"'
            )
