"""The numba twins of the library's torch code: commits, masks from logits, accepting drafts."""

import math
import random
from dataclasses import fields, replace

import pytest
import torch

import tokendraw
from tokendraw import Batch, RequestTable, SamplerConfig, SampleResult, SamplingParams
from tokendraw.backends.cpu.operations import find_masks
from tokendraw.interface.drafts import Drafts
from tokendraw.interface.masks import SamplingMasks, write_masks
from tokendraw.interface.state import COUNT_MASK, SPILL, Integer
from tokendraw.interface.verification import VerifyResult, accept_drafts


def assert_same_state(ours, due):
    """All but the spare slot, and the unused pairs of `spills`, which only torch ops write to."""
    assert torch.equal(ours.steps, due.steps)
    for name in ("integers", "history", "counts", "counted"):
        assert torch.equal(getattr(ours.state, name)[:-1], getattr(due.state, name)[:-1]), name
    for slot, used in enumerate(due.state.integers[:-1, Integer.SPILLS].tolist()):
        assert torch.equal(ours.state.spills[slot, :used], due.state.spills[slot, :used])


def twin_tables(config, requests):
    tables = [RequestTable(config, "cpu", backend=name) for name in ("cpu", "reference")]
    for table in tables:
        for request in requests:
            table.add(*request)
    return tables


def test_commits_match_torch_through_windows_masks_failures_and_a_full_history():
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    features = ["penalties", "speculation"]
    config = SamplerConfig(vocab_size=70, max_requests=6, max_history=40, features=features)
    requests = [
        (SamplingParams(presence_penalty=1, penalty_window=window), [3, 69, 3, 5], [5, 5])
        for window in (0, 1, 2, 5, 9)
    ]
    tables = twin_tables(config, [*requests, (SamplingParams(),)])
    drafts = torch.zeros(8, 2, dtype=torch.int64)
    for _ in range(60):
        slots = [rng.randrange(-1, 6) for _ in range(8)]
        batches = [table.batch(slots, drafts=drafts) for table in tables]
        result = VerifyResult.empty(batches[0], config)
        result.tokens.copy_(
            torch.tensor([-1, 3, 5, 64, 99])[torch.randint(5, (8, 3), generator=generator)]
        )
        result.counts.random_(4, generator=generator)
        mask = torch.rand(8, generator=generator) < 0.8
        for table, batch in zip(tables, batches, strict=True):
            table.commit(batch, result, mask)
        assert_same_state(*batches)
    assert tables[0].batch(range(6)).steps.min() > config.max_history


@pytest.mark.parametrize(
    ("length", "token", "spill"), [(COUNT_MASK, 1, SPILL), (40_000, 2, -SPILL)]
)
def test_a_count_spills_and_borrows_as_in_torch(length, token, spill):
    config = SamplerConfig(vocab_size=4, max_requests=1, max_history=60_000, features=["penalties"])
    params = SamplingParams(frequency_penalty=1, penalty_window=40_000)
    tables = twin_tables(config, [(params, [], [1] * length)])
    batches = [table.batch([0]) for table in tables]
    result = SampleResult(tokens=torch.tensor([token]), status=torch.zeros(1, dtype=torch.int32))
    for table, batch in zip(tables, batches, strict=True):
        if spill < 0:
            batch.state.counts[0, 1] = 1  # as if all but one of the stored count had left
        for _ in range(3):
            table.commit(batch, result)
    assert_same_state(*batches)
    assert [1, spill] in batches[0].state.spills[0].tolist()


@pytest.mark.parametrize("vocab", [1, 9, 64, 203])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_found_masks_match_torch_in_any_layout(vocab, dtype):
    values = torch.tensor([0, -3, -math.inf, -math.inf, math.inf, math.nan], dtype=dtype)
    picks = torch.randint(6, (5, 2 * vocab + 6), generator=torch.Generator().manual_seed(vocab))
    wide, sources = values[picks], torch.tensor([4, -1, 0, 0, 2, 1])
    for logits in (wide, wide[:, 1::2], wide.t().contiguous().t()):
        for width in (0, 5, vocab):
            ours, due = (SamplingMasks.empty(6, "cpu", vocab, width) for _ in range(2))
            find_masks(logits, sources, ours)
            kept = logits[sources, :vocab].isfinite() & (sources >= 0)[:, None]
            write_masks(kept, due.counts, due.token_ids, due.packed)
            for name in ("counts", "token_ids", "packed"):
                assert torch.equal(getattr(ours, name), getattr(due, name)), name


def test_drafts_are_accepted_as_in_torch_whatever_their_layout_holds():
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    rows, requests = 40, 3000
    config = SamplerConfig(vocab_size=2, max_requests=rows, features=["speculation"])
    logits = torch.zeros(rows, 2).index_fill(0, torch.tensor([7, 20]), math.nan)
    drafts = Drafts(
        tokens=integers(0, 2, requests, 3),
        owners=integers(-2, requests + 2, rows),
        depths=integers(-1, 6, rows),
        first_rows=integers(-2, rows + 2, requests),
        counts=integers(-1, 5, requests),
    )
    slots, steps = integers(-2, 12, rows), integers(0, 9, rows)
    batch = Batch(slots=slots, steps=steps, seed=torch.arange(rows), drafts=drafts)
    ours = tokendraw.create_sampler("cpu", config, backend="cpu").verify(logits, batch)
    due = accept_drafts(batch, replace(VerifyResult.empty(batch, config), rows=ours.rows))
    for field in fields(due)[:3]:
        assert torch.equal(getattr(ours, field.name), getattr(due, field.name)), field.name
    assert set(ours.counts.tolist()) == {0, 1, 2, 3, 4}
