"""Tokens that every backend and every release must reproduce. Rows are added, never changed."""

import json
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from .recipes import RECIPES

CASES: list[dict[str, Any]] = json.loads(
    files("tokendraw.testing").joinpath("golden.json").read_text(encoding="utf-8")
)


def logits_of(case: dict[str, Any]) -> Tensor:
    """The case's one row, in its own dtype."""
    recipe, vocab_size, salt, dtype = case["logits"]
    return RECIPES[recipe](1, vocab_size, salt)[0].to(getattr(torch, dtype))
