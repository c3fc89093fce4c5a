"""The backend under test, with the calls and checks that the suite's tests share."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import Batch, Sampler, SamplerConfig, SampleResult, Status, create_sampler
from ..interface.batch import OPTIONAL_SETTINGS
from ..interface.tensors import concrete_device
from . import oracle
from .agreement import Disagreement, disagreements, reference_result
from .targets import Target

MAX_ROWS = 1024

_Size = TypeVar("_Size")


class Subject:
    """Settings are named as in `tokendraw.sample`, each a scalar or one value a row.

    Unless they are given, the seed of a row is its number and its step is 0. Logits may be on
    the host, and one row of them is repeated for as many rows as the settings have.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.name = target, target.name
        self.device = concrete_device(target.device)
        self.dtypes = [getattr(torch, name) for name in target.record.dtypes]
        self.model_dtype = torch.bfloat16 if torch.bfloat16 in self.dtypes else torch.float32
        self._samplers: dict[int, Sampler] = {}

    def size(self, cpu: _Size, *, emulated: _Size, accelerator: _Size | None = None) -> _Size:
        """The size of a test that this backend can afford."""
        if self.target.emulated:
            return emulated
        return cpu if self.device.type == "cpu" or accelerator is None else accelerator

    def create(self, vocab_size: int, **config: Any) -> Sampler:
        """A new sampler."""
        config = {"max_requests": MAX_ROWS, "dtypes": self.dtypes, **config}
        return create_sampler(
            self.device, SamplerConfig(vocab_size=vocab_size, **config), backend=self.name
        )

    def sampler(self, vocab_size: int) -> Sampler:
        """The sampler that all tests of this vocabulary share."""
        if vocab_size not in self._samplers:
            self._samplers[vocab_size] = self.create(vocab_size)
        return self._samplers[vocab_size]

    def batch(self, rows: int, *, slots: Sequence[int] | None = None, **settings: Any) -> Batch:
        """A batch made without the checks on values. With `slots`, settings are by slot."""
        steps = settings.pop("step", 0)
        requests = rows if slots is None else _count_rows(settings)
        seeds = _spread(settings.pop("seed", range(requests)), requests)

        def tensor(values: Any, count: int, dtype: torch.dtype) -> Tensor:
            return torch.tensor(_spread(values, count), dtype=dtype).to(self.device)

        optional: dict[str, Any] = {
            name: tensor(values, requests, OPTIONAL_SETTINGS[name])
            for name, values in settings.items()
        }
        return Batch(
            slots=tensor(range(rows) if slots is None else slots, rows, torch.int64),
            steps=tensor(steps, rows, torch.int64),
            seed=tensor([(seed + 2**63) % 2**64 - 2**63 for seed in seeds], requests, torch.int64),
            **optional,
        )

    def with_split_seeds(self, batch: Batch) -> Batch:
        """The same batch with its seeds as int32 [slots, 2]."""
        seeds = batch.seed.cpu()
        return replace(batch, seed=torch.stack([seeds, seeds >> 32], 1).int().to(self.device))

    def sample(
        self, logits: Tensor, *, vocab_size: int | None = None, **settings: Any
    ) -> SampleResult:
        logits, batch = self._prepare(logits, settings)
        return self.sampler(vocab_size or logits.shape[1]).sample(logits, batch)

    def tokens(self, logits: Tensor, **settings: Any) -> list[int]:
        """The tokens of rows that must all succeed."""
        return self.sample(logits, **settings).check().tokens.tolist()

    def expect(
        self,
        logits: Tensor,
        tokens: int | Sequence[int],
        status: int | Sequence[int] = Status.OK,
        **settings: Any,
    ) -> None:
        """Fail unless each row gets exactly this token and status."""
        __tracebackhide__ = True
        result = self.sample(logits, **settings)
        rows = len(result.tokens)
        found = zip(result.tokens.tolist(), result.status.tolist(), strict=True)
        due = zip(_spread(tokens, rows), _spread(status, rows), strict=True)
        for row, (outcome, wanted) in enumerate(zip(found, due, strict=True)):
            if outcome != wanted:
                fault = f"got {_outcome(*outcome)}; due: {_outcome(*wanted)}"
                raise _failure(fault, logits, settings, row)

    def expect_support(self, logits: Tensor, support: Collection[int], **settings: Any) -> None:
        """Fail unless one row keeps exactly these tokens.

        The tokens on each side of the cut get a seed under which they win if they are kept.
        """
        __tracebackhide__ = True
        values, support = logits.double().numpy(), set(support)
        levels = oracle.levels(values, settings.get("temperature", 1.0))
        order = [int(t) for t in np.argsort(-values, kind="stable") if levels[t] > -math.inf]
        reach = self.size(8, emulated=1)
        kept = [token for token in order if token in support][-reach:]
        cut = [token for token in order if token not in support][:reach]
        seeds = {token: oracle.seed_that_draws(levels, token) for token in kept + cut}
        if any(seeds[token] is None for token in kept):
            raise ValueError(f"tokens {kept} are too rare to be probed; flatten the logits")
        probes = {token: seed for token, seed in seeds.items() if seed is not None}
        settings["seed"] = [*probes.values(), *range(self.size(16, emulated=0))]
        drawn = self.tokens(logits, **settings)
        for row, token in enumerate(drawn):
            if token not in support:
                raise _failure(f"drew token {token}, which is to be cut", logits, settings, row)
        for row, token in enumerate(kept):
            if drawn[row] != token:
                fault = f"drew token {drawn[row]}; token {token} is to be kept, and then wins"
                raise _failure(fault, logits, settings, row)

    def expect_reference(
        self, logits: Tensor, *, vocab_size: int | None = None, **settings: Any
    ) -> list[Disagreement]:
        """Fail unless each row is the reference's or a near-tie. Returns the near-ties."""
        __tracebackhide__ = True
        placed, batch = self._prepare(logits, settings)
        vocab_size = vocab_size or placed.shape[1]
        due = reference_result(placed, batch, vocab_size)
        result = self.sampler(vocab_size).sample(placed, batch)
        for row in (result.status != due.status).nonzero()[:1, 0].tolist():
            found, wanted = (
                _outcome(int(r.tokens[row]), int(r.status[row])) for r in (result, due)
            )
            raise _failure(f"got {found}; due: {wanted}", logits, settings, row)
        differing = disagreements(placed, batch, vocab_size, result.tokens, due)
        for case in differing:
            if not case.near_tie:
                fault = f"got token {case.token}; due: {case.expected}, by a gap of {case.gap:.3g}"
                raise _failure(fault, logits, settings, case.row)
        return differing

    def _prepare(self, logits: Tensor, settings: dict[str, Any]) -> tuple[Tensor, Batch]:
        logits = logits.to(self.device)
        if logits.ndim == 1:
            rows = len(settings["slots"]) if "slots" in settings else _count_rows(settings)
            logits = logits.repeat(rows, 1)
        return logits, self.batch(len(logits), **settings)


def _spread(values: Any, count: int) -> list[Any]:
    return list(values) if isinstance(values, Sequence) else [values] * count


def _count_rows(settings: dict[str, Any]) -> int:
    return max((len(v) for v in settings.values() if isinstance(v, Sequence)), default=1)


def _outcome(token: int, status: int) -> str:
    name = Status(status).name if status in list(Status) else status
    return f"token {token}, status {name}"


def _failure(fault: str, logits: Tensor, settings: dict[str, Any], row: int) -> AssertionError:
    """Show the one row that went wrong, with all that is needed to run it again."""
    own = {"seed": row, "step": 0, **settings}
    if "slots" not in settings:
        own = {name: v[row] if isinstance(v, Sequence) else v for name, v in own.items()}
    values = (logits if logits.ndim == 1 else logits[row]).detach().float().cpu()
    ids = (values != -math.inf).nonzero()[:, 0]
    shown = ids[values[ids].argsort(descending=True, stable=True)[:12]].sort().values.tolist()
    rest = f"{len(ids) - len(shown)} more, none higher" if len(ids) > len(shown) else "else -inf"
    by_id = ", ".join(f"{token}: {values[token]:.9g}" for token in shown)
    return AssertionError(
        f"row {row}: {fault}\n"
        f"settings: {', '.join(f'{name}={value}' for name, value in own.items())}\n"
        f"logits: {logits.dtype}, {len(values)} columns, {{{by_id}}}, {rest}"
    )
