"""Gives each prompt its seed, also where a pipeline has cut the prompts into batches."""

import inspect
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from ...interface.checks import is_list, listed
from ...interface.params import check_setting


@dataclass
class _Progress:
    """How far a run of batches has come: the prompts that are done, and their hashes."""

    done: int = 0
    seen: set[int] = field(default_factory=set)


_PIPELINES: WeakKeyDictionary[Any, _Progress] = WeakKeyDictionary()  # by the run's batch iterator


class Seeds:
    """A call's `seed`: one for all prompts, one for each, or None."""

    def __init__(self, seed: Any, *, by_keyword: bool) -> None:
        self.each = None
        if is_list(seed):
            self.each = [check_setting("seed", one) for one in listed("seed", seed, "seeds")]
        self._shared = None if self.each is not None else check_setting("seed", seed)
        self._progress, self._in_pipeline = _Progress(), False
        self._total: int | None = None  # a pipeline's count of prompts, if it knows
        self._ends: list[bool] | None = None  # whether each row is its input's last chunk
        self._places: list[int] = []  # of this call's prompts, among all
        if seed is not None:
            self._join_pipeline(by_keyword)

    def take(self, prompts: int) -> list[int | None]:
        """The seeds of this call's prompts."""
        if self.each is None:
            return [self._shared] * prompts
        total = self._total if self._in_pipeline else prompts
        if not self._in_pipeline:
            self._places = list(range(prompts))
        places = self._places = self._places or self._advance(prompts)
        if total not in (None, len(self.each)) or places[-1] >= len(self.each):
            raise ValueError(
                f"seed has {len(self.each)} values for {total or 'more'} prompts; "
                "give one, or one for each"
            )
        return [self.each[place] for place in places]

    def _advance(self, prompts: int) -> list[int]:
        places = []
        for is_last in self._ends or [True] * prompts:  # a long input's chunks share its seed
            places.append(self._progress.done)
            self._progress.done += is_last
        return places

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def warn_of_repeats(self, prompts: Sequence[Hashable]) -> None:
        seen = self._progress.seen
        expected = len(seen) + len(prompts)
        seen.update(map(hash, prompts))
        if len(seen) < expected:
            warnings.warn(
                "a prompt is repeated under one seed, so its texts will be equal; for several "
                "samples pass num_return_sequences, or a seed for each prompt",
                stacklevel=2,
            )

    def _join_pipeline(self, by_keyword: bool) -> None:
        """A pipeline gives each batch the same arguments, and only the call stack tells of it."""
        frame, ends = inspect.currentframe(), None
        while frame := frame and frame.f_back:
            if not frame.f_globals.get("__name__", "").startswith("transformers.pipelines."):
                continue
            if frame.f_code.co_name == "_forward":
                ends = frame.f_locals.get("is_last")
            run = frame.f_locals.get("self")
            if run is not None and isinstance(getattr(run, "loader", None), DataLoader):
                given = run.params | (run.params.get("generate_kwargs") or {})
                if by_keyword and "seed" not in given:  # a subclass has chosen this batch's seeds
                    return
                self._in_pipeline = True
                self._progress = _PIPELINES.setdefault(run.iterator, self._progress)
                self._ends = [ends] if isinstance(ends, bool) else ends
                try:
                    self._total = len(run.loader.dataset)
                except TypeError:  # the prompts come from a generator
                    self._total = None
                return
