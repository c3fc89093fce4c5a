"""Seeded requests, logits and drafts that mix all the features of a config."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from .. import SamplerConfig
from . import recipes
from .engine import grammar_mask

_FILTERS = {
    "top_n_sigma": [0.5, 2.3],
    "typical_p": [0.23, 0.91],
    "epsilon_cutoff": [3e-4, 0.03],
    "eta_cutoff": [3e-4, 0.03],
    "xtc_probability": [0.5, 1.0],
}


class Traffic:
    """A few favourite tokens lead the logits and fill the histories, so that edits matter."""

    def __init__(self, config: SamplerConfig, seed: int) -> None:
        self._config, self._dice = config, random.Random(seed)
        self._pick = self._dice.choice
        self.favourites = [
            *self._dice.sample(range(config.vocab_size - 1), 3),
            config.vocab_size - 1,
        ]

    def request(self) -> dict[str, Any]:
        """Arguments for `Engine.add`."""
        pick = self._pick
        request = {
            "prompt": self._history(),
            "output": self._history(),
            "seed": self._dice.getrandbits(64),
            "sample_index": pick([0, 0, 3]),
            "temperature": pick([0, 0.3, 0.7, 0.7, 1, 1, 1, 2, 1e-8]),
            "top_k": pick([0, 0, 0, 0, 1, 2, 5, 50, self._config.vocab_size // 2]),
            "top_p": pick([1, 1, 1, 0.9, 0.9, 0.53, 0.97]),
            "min_p": pick([0, 0, 0, 0, 0.05, 1e-3]),
        }
        for feature, chance, settings in self._options():
            if feature in self._config.features and self._chance(chance):
                request |= settings
        return request | self._extensions(request)

    def logits(self, rows: int) -> Tensor:
        return torch.stack([self._row() for _ in range(rows)])

    def by_row(self, rows: int) -> dict[str, Tensor]:
        """The tensors of a batch, for the features that the config lists."""
        vocab_size, features = self._config.vocab_size, self._config.features
        tensors = {}
        if "grammar" in features:
            allowed = [
                self._ids(60) if self._chance(0.2) else range(vocab_size) for _ in range(rows)
            ]
            tensors["grammar_mask"] = torch.stack(
                [grammar_mask(ids, vocab_size) for ids in allowed]
            )
        if "forcing" in features:
            forced = [self._pick([*self._ids(3), vocab_size, *[-1] * 50]) for _ in range(rows)]
            tensors["forced_tokens"] = torch.tensor(forced)
        if "watermark" in features:
            tensors["watermark_skip"] = torch.tensor([self._chance(0.1) for _ in range(rows)])
        return tensors

    def drafts(self, requests: int) -> tuple[Tensor, list[int]]:
        """Tokens, a few of them padded or invalid, and how many of them each request has."""
        width, choices = (
            self._config.max_drafts,
            [*self.favourites * 4, -1, self._config.vocab_size],
        )
        tokens = [[self._pick(choices) for _ in range(width)] for _ in range(requests)]
        return torch.tensor(tokens), [self._dice.randint(0, width) for _ in range(requests)]

    def _options(self) -> list[tuple[str, float, dict[str, Any]]]:
        """A feature, the chance of using it in this way, and the settings."""
        pick, ids, config = self._pick, self._ids, self._config
        penalties = {
            "repetition_penalty": pick([1, 1.2, 0.8]),
            "frequency_penalty": pick([0, 0.3, -0.2]),
            "presence_penalty": pick([0, 0.5]),
            "penalty_window": pick([0, 0, 1, 3, 12]),
        }
        bias = {token: self._dice.uniform(-5, 8) for token in ids(pick([1, 20, 300]))}
        thinking = {
            "thinking_budget": pick([0, 2, 6]),
            "thinking_start_ids": ids(pick([1, 2])),
            "thinking_end_ids": ids(pick([1, 3])),
        }
        dry = {
            "dry_multiplier": 0.8,
            "dry_allowed_length": pick([1, 2]),
            "dry_window": pick([0, 10]),
            "dry_breaker_ids": ids(pick([0, 1])),
        }
        logprobs = {
            "logprobs": pick([0, 1, 5, config.max_logprobs]),
            "logprob_token_ids": ids(pick([0, 3])),
        }
        return [
            ("penalties", 0.6, penalties),
            ("bias", 0.4, {"logit_bias": bias}),
            ("constraints", 0.15, {"allowed_token_ids": ids(pick([1, 30, 300]))}),
            ("constraints", 0.2, {"banned_token_ids": ids(2)}),
            ("constraints", 0.2, {"banned_sequences": [ids(pick([2, 2, 3])) for _ in range(40)]}),
            ("constraints", 0.2, {"no_repeat_ngram_size": pick([1, 2, 3, 5])}),
            ("constraints", 0.2, {"min_tokens": pick([3, 11, 100]), "stop_token_ids": ids(2)}),
            ("constraints", 0.1, thinking),
            ("dry", 0.4, dry),
            *(("filters", 0.22, {name: pick(values)}) for name, values in _FILTERS.items()),
            ("filters", 1, {"xtc_threshold": pick([0.11, 0.013, 0.7])}),
            ("logprobs", 0.85, logprobs),
            ("watermark", 0.15, {"watermark": False}),
        ]

    def _extensions(self, request: dict[str, Any]) -> dict[str, Any]:
        """Settings that bear on those that the request has."""
        features, pick, settings = self._config.features, self._pick, dict[str, Any]()
        if "thinking_message" in features and "thinking_budget" in request:
            markers = {*request["thinking_start_ids"], *request["thinking_end_ids"]}
            message = self._ids(pick([0, 3, 96]))
            settings["thinking_message_ids"] = [token for token in message if token not in markers]
        if "dry_sequences" in features and "dry_multiplier" in request:
            lengths = [pick([2, 3, 3, 5]) for _ in range(pick([0, 3, 20]))]
            settings["dry_breaker_sequences"] = [self._ids(length) for length in lengths]
        if "xtc_spared" in features and "xtc_probability" in request:
            settings["xtc_spared_ids"] = self._ids(pick([0, 1, 3]))
        return settings

    def _row(self) -> Tensor:
        recipe = self._pick([*recipes.RECIPES.values(), recipes.model_like])
        row = recipe(1, self._config.vocab_size, self._dice.getrandbits(20))[0]
        if self._chance(0.7):
            lift = [self._pick([-1, 1, 2, 6]) for _ in self.favourites]
            row[self.favourites] = row.max() + torch.tensor(lift)
        if self._chance(0.06):
            row[self.favourites[:2]] = self._pick([math.inf, math.nan])
        return row

    def _history(self) -> list[int]:
        tokens = self.favourites[: self._pick([2, 4])]
        return [self._pick(tokens) for _ in range(self._pick([0, 1, 10, 40]))]

    def _ids(self, count: int) -> list[int]:
        return [
            self._pick(self.favourites if self._chance(0.6) else range(self._config.vocab_size))
            for _ in range(count)
        ]

    def _chance(self, share: float) -> bool:
        return self._dice.random() < share
