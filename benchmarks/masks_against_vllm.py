"""Checks that sampling masks equal those of vLLM's `SamplingMaskTensors` on the same input.

Without a GPU, set TRITON_INTERPRET=1.
"""

import argparse
import itertools
import math
import runpy
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language

import tokendraw

WIDTH = 32
Lists = namedtuple("Lists", ["token_ids", "offsets", "first_tokens"])


def load_vllm_masks(folder: Path) -> type:
    """Run the one file, with stand-ins for its imports, so that vLLM need not be installed."""
    imports = {
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=triton.language),
        "vllm.v1.outputs": SimpleNamespace(LogprobsTensors=None, SamplingMaskLists=Lists),
    }
    with patch.dict(sys.modules, imports):
        names = runpy.run_path(str(folder / "vllm/v1/worker/gpu/sample/output.py"))
    return names["SamplingMaskTensors"]


def processed_logits(rows: int, vocab_size: int) -> torch.Tensor:
    """Supports on both sides of the width, with NaN and +inf among the rest."""
    logits = torch.randn(rows, vocab_size)
    for row, kept in zip(logits, itertools.cycle([1, 5, WIDTH, WIDTH + 1, 3000]), strict=False):
        cut = torch.randperm(vocab_size)[kept:]
        row[cut] = torch.tensor([-math.inf, math.nan, math.inf])[torch.arange(len(cut)) % 3]
    return logits


def same(theirs_class: type, logits: torch.Tensor, slots: int) -> bool:
    """vLLM leaves unused slots, and ids past a count, unwritten: only their counts are compared."""
    requests = len(logits) // slots
    first_rows = torch.arange(requests + 1, dtype=torch.int32, device=logits.device) * slots
    counts = torch.arange(requests, dtype=torch.int32, device=logits.device) % (slots + 1)
    counts = counts.clamp(min=1) if slots == 1 else counts
    theirs = theirs_class.from_logits(logits, first_rows, counts, WIDTH, slots)
    ours = tokendraw.masks_from_logits(
        logits, width=WIDTH, first_rows=first_rows[:-1], counts=counts, rows_per_request=slots
    )
    used, listed = ours.counts > 0, ours.token_ids >= 0
    their_lists, our_lists = theirs.tolists(counts.cpu().numpy()), tokendraw.HostMasks(ours).lists()
    per_request = np.diff(their_lists.first_tokens or range(requests + 1))
    return (
        torch.equal(ours.counts, theirs.counts)
        and torch.equal(ours.packed[used], theirs.packed_mask[used])
        and torch.equal(ours.token_ids[listed], theirs.token_ids[listed])
        and np.array_equal(our_lists.token_ids, their_lists.token_ids)
        and np.array_equal(our_lists.offsets, their_lists.offsets)
        and np.array_equal(our_lists.tokens_per_request, per_request)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the `vllm` source folder of vLLM 0.33")
    theirs_class = load_vllm_masks(parser.parse_args().folder)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    cases = list(
        itertools.product(
            [7, 8_193, 151_936], [torch.float32, torch.float16], [1, 3], [False, True]
        )
    )
    equal = 0
    for vocab_size, dtype, slots, transposed in cases:
        logits = processed_logits(12, vocab_size).to(device, dtype)
        if same(theirs_class, logits.T.contiguous().T if transposed else logits, slots):
            equal += 1
        else:
            print(f"differs: {vocab_size=}, {dtype=}, {slots=}, {transposed=}")
    print(f"{equal} of {len(cases)} cases are equal on {device}")
    return int(equal != len(cases))


if __name__ == "__main__":
    sys.exit(main())
