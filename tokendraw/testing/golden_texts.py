"""Texts that every backend and release must reproduce under the optional features."""

import json
from importlib.resources import files
from typing import Any

import torch

from . import recipes
from .engine import Engine
from .subject import Subject

CASES: dict[str, dict[str, Any]] = json.loads(
    files("tokendraw.testing").joinpath("golden_texts.json").read_text(encoding="utf-8")
)


def write(subject: Subject, case: dict[str, Any], length: int) -> list[int]:
    """The first tokens of a case. Its logits are the same at each step, so that it repeats."""
    engine = Engine(subject, case["setup"], needs=case["needs"])
    vocab_size, settings = engine.config.vocab_size, dict(case["settings"])
    logits = recipes.tied(1, vocab_size, salt=5)[0] + recipes.flat(1, vocab_size)[0]
    if "logit_bias" in settings:
        settings["logit_bias"] = dict(settings["logit_bias"])
    slot = engine.add([1, 2, 3], seed=2**40 + 7, **settings)
    text: list[int] = []
    while len(text) < length:
        if "rejection" in case["needs"]:
            proposal = logits[None, None] * 2
            result = engine.verify([slot], logits, torch.argmax(proposal, 2), draft_logits=proposal)
            text += result.tokens[0, : result.counts[0]].tolist()
        else:
            text += engine.advance([slot], logits)
    return text[:length]
