"""Holds a whole result to the reference's, and excuses a row only if rounding explains it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .. import Batch, SamplerConfig, SampleResult, Status, VerifyResult
from ..backends.reference.pipeline import Pipeline
from ..backends.reference.sampler import ReferenceSampler
from ..interface.options import RowOptions
from ..interface.rows import RowSettings
from ..interface.state import Real
from .agreement import NEAR_TIE
from .engine import TOLERANCE

# Rounding may move a limit past several rare tokens, so each size of error is tried.
_ERRORS = [sign * NEAR_TIE / 2**halvings for halvings in range(11) for sign in (1, -1)]
_LIMITS = (
    Real.TOP_N_SIGMA,
    Real.TYPICAL_P,
    Real.EPSILON_CUTOFF,
    Real.ETA_CUTOFF,
    Real.XTC_THRESHOLD,
)


class Judge:
    """The reference's view of one call."""

    def __init__(
        self,
        config: SamplerConfig,
        logits: Tensor,
        batch: Batch,
        draft_logits: Tensor | None = None,
    ) -> None:
        self._config, self._batch, self._draft_logits = config, batch, draft_logits
        self._pipelines = list(ReferenceSampler(logits.device, config).pipelines(logits, batch))
        self._due = SampleResult.empty(len(logits), logits.device, config)
        for pipeline in self._pipelines:
            pipeline.write(self._due, draft_logits)

    def faults(self, result: SampleResult | VerifyResult) -> dict[int, str]:
        """What is wrong with each row that is neither the reference's nor a near-tie."""
        if isinstance(result, VerifyResult):
            return self._verification_faults(result)
        found = {row: self._row_fault(result, row) for row in range(len(result.tokens))}
        return {row: fault for row, fault in found.items() if fault}

    def _verification_faults(self, result: VerifyResult) -> dict[int, str]:
        """Only the rows that a request reaches mean anything."""
        drafts, faults = self._batch.drafts, {}
        assert drafts is not None and drafts.first_rows is not None and drafts.counts is not None
        for request, first in enumerate(drafts.first_rows.tolist()):
            proposed = drafts.tokens[request, : drafts.counts[request]].tolist()
            tokens, status = [], 0
            for row, draft in enumerate([*proposed, None], first):
                if fault := self._row_fault(result.rows, row):
                    faults[row] = fault
                status = int(result.rows.status[row])
                if status != Status.OK or self._batch.slots[row] == -1:
                    break
                tokens.append(int(result.rows.tokens[row]))
                if tokens[-1] != draft:
                    break
            due = [tokens + [-1] * (result.tokens.shape[1] - len(tokens)), len(tokens), status]
            got = [part[request].tolist() for part in (result.tokens, result.counts, result.status)]
            if got != due:
                faults.setdefault(first, f"tokens, count and status are {got}; due: {due}")
        return faults

    def _row_fault(self, result: SampleResult, row: int) -> str | None:
        if not (fault := _difference(result, self._due, row)):
            return None
        token, rounded = int(result.tokens[row]), self._empty_like_due()
        if not 0 <= token < self._config.vocab_size:
            return fault
        for pipeline in _rounded(self._row_pipeline(row)):
            pipeline.noise[0, token] *= math.exp(-NEAR_TIE)
            pipeline.write(rounded, self._draft_logits)
            if not _difference(result, rounded, row):
                return None
        return fault

    def _empty_like_due(self) -> SampleResult:
        return SampleResult.empty(len(self._due.tokens), self._due.tokens.device, self._config)

    def _row_pipeline(self, row: int) -> Pipeline:
        chunk = next(pipeline for pipeline in self._pipelines if row < pipeline.rows.stop)
        own = slice(row - chunk.rows.start, row - chunk.rows.start + 1)
        return replace(
            chunk,
            rows=slice(row, row + 1),
            raw=chunk.raw[own],
            settings=RowSettings._make(column[own] for column in chunk.settings),
            options=RowOptions._make(None if c is None else c[own] for c in chunk.options),
        )


def _rounded(pipeline: Pipeline) -> Iterator[Pipeline]:
    """The row as it is, and then with each limit that is in use moved by a rounding error."""
    yield pipeline
    settings, options = pipeline.settings, pipeline.options
    for error in _ERRORS:
        for name in ("top_p", "min_p"):
            if 0 < (limit := getattr(settings, name)) < 1:
                moved = settings._replace(**{name: limit * (1 + error)})
                yield replace(pipeline, settings=moved)
        for column in _LIMITS if options.reals is not None else ():
            assert options.reals is not None
            reals = options.reals.clone()
            if reals[0, column] != 0 and (column, reals[0, column]) != (Real.TYPICAL_P, 1):
                reals[0, column] *= 1 + error
                yield replace(pipeline, options=options._replace(reals=reals))


def _difference(result: SampleResult, due: SampleResult, row: int) -> str | None:
    for (name, found), wanted in zip(parts(result).items(), parts(due).values(), strict=True):
        found, wanted = found[row].cpu().view(-1), wanted[row].cpu().view(-1)
        same = found == wanted
        if found.is_floating_point():
            same = torch.isclose(found, wanted, equal_nan=True, **TOLERANCE)
        if not same.all():
            at = int((~same).nonzero()[0])
            shown = slice(at, at + 6)
            return f"{name} from index {at}: {found[shown].tolist()}; due: {wanted[shown].tolist()}"
    return None


def parts(result: SampleResult) -> dict[str, Tensor]:
    """Every tensor of a result, by name."""
    records = {"": result, "logprobs.": result.logprobs, "masks.": result.masks}
    return {
        prefix + name: value
        for prefix, record in records.items()
        if record is not None
        for name, value in vars(record).items()
        if isinstance(value, Tensor)
    }
