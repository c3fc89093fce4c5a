"""Options that several commands share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

DTYPES = ("float32", "bfloat16", "float16")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the accelerator, or else the CPU. Raises `ValueError`."""
    import torch

    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except Exception as error:  # each device's support fails with an error class of its own
        raise ValueError(f"cannot use device {name!r}: {first_sentence(error)}") from None
    return probe.device


def first_sentence(error: BaseException) -> str:
    """Other libraries' messages run to paragraphs."""
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
