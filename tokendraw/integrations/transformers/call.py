"""The state of one call to `generate`, in which a model such as Whisper runs several loops."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..screening import KeptHead, deferring
from .drafts import DraftedDraw
from .draw import Draw, Plan
from .generation_config import REPORTS, split_settings
from .padding import real_positions
from .seeds import Seeds

OWN_LOOP = "this model's generate has a loop of its own, which tokendraw lacks"
_TEXT_INPUTS = {"inputs", "input_ids", "attention_mask", "token_type_ids", "position_ids"}


class Call:
    """It travels among the logits processors, so that threads can share one model.

    Attributes:
        prompts: Their count, where a loop may run only some of them.
        rows: Which of the prompts' samples the next loop runs, if not all.
        retries: The rows that the loop after this one will run.
        reached: Whether any of transformers' loops has begun.
        draw: That of the latest loop, if it draws.
        scope: Ends what a loop has set up in this thread.
    """

    def __init__(
        self, added: dict[str, Any], keywords: dict[str, Any], config: Any, backend: str | None
    ) -> None:
        self.added, self._keywords, self._backend = added, keywords, backend
        self.reports = bool(REPORTS & added.keys())
        self.prompts: int | None = None
        self.rows: list[int] | None = None
        self.retries: list[int] = []
        self.draw: Draw | None = None
        self.reached, self.scope = False, ExitStack()
        self._samples_each = config.num_return_sequences or 1
        self._seeds = Seeds(added.get("seed"), by_keyword="seed" in keywords)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        raise ValueError(OWN_LOOP)  # transformers' loops get a `Draw` in its place

    def mode(self, config: Any) -> str:
        return config.get_generation_mode(self._keywords.get("assistant_model")).value

    def start(
        self, config: Any, inputs: Tensor | None, mask: Tensor | None, embeds: Any, width: int
    ) -> Any:
        """Make the `Draw` of a loop, and return the settings that are left to transformers."""
        params, remainder = split_settings(config, self.added)
        if config.do_sample and self._seeds.is_shared and inputs is not None and not self.reached:
            self._seeds.warn_of_repeats(self._texts(inputs))
        drafts = self.mode(config) == "assisted_generation"
        plan = Plan(
            params=params,
            added=self.added,
            rows=self._seed_rows,
            real=real_positions(mask, embeds, width, config),
            width=width,
            config=config,
            backend=self._backend,
        )
        streams = self._keywords.get("streamer") is not None
        self.draw = (DraftedDraw if drafts else Draw)(plan, keeps=self.reports, streams=streams)
        self.reached = True
        return remainder

    def screen(self, head: KeptHead, layer: nn.Module) -> None:
        """Have the loop's logits deferred, unless something besides its draw would see them."""
        if type(draw := self.draw) is Draw and not draw.plan.shows_logits:
            draw.head = head
            self.scope.enter_context(deferring(layer))

    def after_step(self, input_ids: Tensor, scores: Any, **kwargs: object) -> Tensor:
        """A stopping rule that never stops. It runs once the loop has read the tokens."""
        if self.draw is not None:
            self.draw.settle(input_ids.shape[1], scores)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def end_loop(self) -> None:
        self.scope.close()
        draw, self.draw = self.draw, None
        if draw is not None:
            draw.check()

    def _seed_rows(self, count: int) -> list[tuple[int | None, int]]:
        each = self._samples_each
        prompts = self.prompts or count // each
        if self.prompts and len(self._seeds.each or ()) == prompts * each:
            prompts, each = prompts * each, 1  # Whisper may have a seed for each sample
        seeds = self._seeds.take(prompts)
        rows = [(seed, index) for seed in seeds for index in range(each)]
        if self.rows is None:
            return rows
        return [rows[row] for row in self.rows] + [(0, 0)] * (count - len(self.rows))  # padding

    def _texts(self, inputs: Tensor) -> list[tuple[int, ...]]:
        """The prompts' ids, or nothing if sounds or images may tell them apart."""
        others = {name for name, value in self._keywords.items() if isinstance(value, Tensor)}
        if inputs.is_floating_point() or inputs.ndim != 2 or others - _TEXT_INPUTS:
            return []
        mask = self._keywords.get("attention_mask")
        if mask is None or mask.shape != inputs.shape:
            return list(map(tuple, inputs.tolist()))
        rows = zip(inputs.cpu(), mask.cpu() != 0, strict=True)
        return [tuple(ids[real].tolist()) for ids, real in rows]


def find(kind: type, processors: Iterable[Any] | None) -> Any:
    return next((one for one in processors or () if isinstance(one, kind)), None)
