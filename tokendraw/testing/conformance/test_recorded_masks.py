"""From logits or a result to the trainer. Any backend serves `masks_from_logits`."""

from math import inf, nan

import pytest
import torch

from ... import HostMasks, committed_masks, masks_from_logits, score
from .. import recipes
from ..engine import Engine, supports
from ..layouts import LAYOUTS
from ..recipes import MEDIUM
from ..setups import VOCAB

pytestmark = pytest.mark.tokendraw_capability("recorded masks")


def _find(subject, logits, **options):
    return masks_from_logits(logits.to(subject.device), width=10, backend=subject.name, **options)


def test_finite_means_kept_and_padding_columns_do_not_count(subject):
    logits = recipes.row({0: -6e4, 1: nan, 2: inf, 8: 0, 202: 1, 203: 1}, VOCAB + 5)[None]
    for dtype in subject.dtypes:
        assert supports(_find(subject, logits.to(dtype), vocab_size=VOCAB)) == [[0, 8, 202]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_are_found_under_any_strides(subject, layout):
    logits = recipes.sparse(2, subject.size(5 * MEDIUM, emulated=MEDIUM))
    due = [row.isfinite().nonzero()[:, 0].tolist() for row in logits]
    assert supports(_find(subject, LAYOUTS[layout](logits.to(subject.device)))) == due


def test_a_request_has_fixed_slots_and_the_unused_ones_have_count_zero(subject):
    logits = torch.stack([recipes.row({row: 0, 100: 0}, VOCAB) for row in range(5)])
    first_rows, counts = torch.tensor([[2, 0, 1, 4], [3, 1, 0, 2]], device=subject.device).int()
    masks = _find(subject, logits, first_rows=first_rows, counts=counts, rows_per_request=3)
    rows = [2, 3, 4, 0, None, None, None, None, None, 4, None, None]
    assert supports(masks) == [[] if row is None else [row, 100] for row in rows]


def test_a_verification_gives_a_slot_for_each_committed_token(subject):
    engine = Engine(subject, needs=["masks", "speculation"])
    slots = [engine.add(), -1, engine.add()]
    batch = engine.batch(slots, drafts=torch.tensor([[0], [0], [9]]), draft_counts=[1, 0, 1])
    logits = torch.stack([engine.row({row: 0, 100: -99}) for row in range(5)])
    masks = committed_masks(batch, engine.sampler.verify(engine.place(logits, batch), batch))
    assert supports(masks) == [[0, 100], [1, 100], [], [], [3, 100], []]
    assert HostMasks(masks).lists().tokens_per_request.tolist() == [2, 0, 1]


def test_the_host_gets_the_masks_as_they_were_when_the_copy_was_asked_for(subject):
    masks = _find(subject, recipes.row({3: 0}, VOCAB)[None])
    if subject.device.type == "cuda":
        torch.cuda._sleep(10**8)  # a read that did not wait would come before the copy
        torch.cuda.set_sync_debug_mode("error")
    try:
        masks.token_ids[0, :1].fill_(5)
        copy = HostMasks(masks)
        masks.token_ids.fill_(7)
    finally:
        if subject.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert copy.lists().token_ids.tolist() == [5]


def test_a_trainers_score_equals_the_rollouts_logprob(subject):
    engine, rows = Engine(subject, needs=["masks", "logprobs"]), subject.size(44, emulated=3)
    logits, settings = recipes.model_like(rows, VOCAB), recipes.mixed_settings(rows)
    requests = [{k: v[row] for k, v in settings.items() if k != "step"} for row in range(rows)]
    logits = logits.to(subject.device, subject.model_dtype)
    result = engine.sample([engine.add(logprobs=0, **request) for request in requests], logits)
    temperature = torch.tensor(settings["temperature"])
    for masks in (result.masks, HostMasks(result.masks).lists()):
        scores = score(logits, result.tokens, temperature=temperature, masks=masks)
        torch.testing.assert_close(scores, result.logprobs.chosen, rtol=0, atol=1e-5)
