"""The plugin's sampler beside SGLang's own, on SGLang's records. `.ci/sglang` runs these."""

import math
import random

import pytest
import torch

import tokendraw

stock = pytest.importorskip("sglang.srt.layers.sampler")

from sglang.srt.layers.logits_processor import SamplingMaskStatus  # noqa: E402
from sglang.srt.managers.req_types import TokenIdRows  # noqa: E402

from benchmarks.sglang_step import Step, start  # noqa: E402
from tokendraw.integrations.sglang.sampler import TokendrawSampler  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 3000
FILTERS = ("temperature", "top_k", "top_p", "min_p")
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 4}
MASK = {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}


@pytest.fixture(scope="module", autouse=True)
def scheduler():
    start(DEVICE, sampling_backend="pytorch")


@pytest.fixture
def ours():
    return TokendrawSampler()


def random_logits(rows, seed=0):
    return 3 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def random_settings(rows):
    choices = ([0, 0.4, 1, 1.7], [-1, 1, 5, 300], [1, 0.3, 0.9], [0, 0, 0.05])
    pick = random.Random(rows).choice
    return [dict(zip(FILTERS, map(pick, choices), strict=True)) for _ in range(rows)]


def call(sampler, requests, logits, position=0):
    positions = torch.full((len(requests),), position, device=DEVICE)
    return Step(requests, VOCAB, DEVICE).call(sampler, logits.clone(), positions)


def lists(rows):
    return [torch.as_tensor(row).tolist() for row in rows]


def test_a_seeded_request_gets_the_tokens_of_sample_in_any_batch(ours):
    settings, logits = random_settings(300), random_logits(300)
    seeds = [-(2**63), 2**63 - 1, *range(-1, 297)]
    columns = {name: [row[name] for row in settings] for name in FILTERS}
    due = tokendraw.sample(
        logits, **columns, seed=seeds, step=8, order="sglang", backend="reference"
    ).tokens
    requests = [row | {"sampling_seed": seed} for row, seed in zip(settings, seeds, strict=True)]
    for rows in (slice(3, 4), slice(0, 300), slice(5, 60)):
        for other in ({}, LOGPROBS, MASK | {"top_k": 3}):
            batch = torch.cat([logits[rows], logits[:1]])
            assert call(ours, [*requests[rows], other], batch, 7)[0][:-1].equal(due[rows])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_batch_that_lasts_follows_its_positions_and_keeps_earlier_tokens(ours, dtype):
    step, logits = Step([{"sampling_seed": 5}], VOCAB, DEVICE), random_logits(1)
    positions = torch.arange(20, dtype=dtype, device=DEVICE)
    with torch.inference_mode():
        tokens = [step.call(ours, logits, positions[:1])[0]]
    tokens += [step.call(ours, logits, position[None])[0] for position in positions[1:]]
    due = tokendraw.sample(logits.expand(20, -1), seed=5, step=range(1, 21), backend="reference")
    assert torch.cat(tokens).equal(due.tokens)


def test_batches_of_one_size_that_take_turns_each_keep_their_own_settings(ours):
    logits, positions = random_logits(4), torch.zeros(4, dtype=torch.int64, device=DEVICE)
    rows = [{"top_k": 1}, {"temperature": 9}, {"top_p": 1e-6}, {"sampling_seed": 3}, {"min_p": 1}]
    steps = [Step([row] * 4, VOCAB, DEVICE) for row in rows]
    seeded = tokendraw.sample(logits, seed=3, step=1, backend="reference").tokens
    for _ in range(3):
        first, hot, nucleus, own, last = (step.call(ours, logits, positions)[0] for step in steps)
        assert first.equal(logits.argmax(1)) and first.equal(nucleus) and first.equal(last)
        assert own.equal(seeded) and not hot.equal(first)


def test_unseeded_rows_have_fresh_noise_that_follows_the_seed_that_ranks_share():
    def rank(seed):
        torch.manual_seed(seed)
        sampler, step = TokendrawSampler(), Step([{}] * 8, VOCAB, DEVICE)
        flat = torch.zeros(8, VOCAB, device=DEVICE)
        return torch.cat([step.call(sampler, flat, flat[:, 0].long())[0] for _ in range(20)])

    assert rank(1).equal(rank(1)) and not rank(1).equal(rank(2))
    assert len(rank(1).unique()) >= 150  # of 160


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize(
    "requests",
    [
        [row | LOGPROBS for row in random_settings(12)],
        [LOGPROBS | {"temperature": 0.5, "top_k": 1}] * 2,
        [LOGPROBS | {"top_logprobs_num": 70}, {}, LOGPROBS | {"token_ids_logprob": [9, 2, 9]}],
        [{"return_logprob": True, "token_ids_logprob": list(range(count))} for count in (0, 40)],
        [LOGPROBS | {"token_ids_logprob": TokenIdRows([[1]])}],
        [LOGPROBS | {"top_logprobs_num": VOCAB, "temperature": 1.5}, LOGPROBS],
        [LOGPROBS | {"token_ids_logprob": list(range(2049))}],
    ],
    ids=["mixed", "greedy", "ragged", "named", "by position", "every token", "many named"],
)
def test_logprobs_are_sglangs(monkeypatch, requests, original):
    monkeypatch.setattr(stock, "SGLANG_RETURN_ORIGINAL_LOGPROB", original)
    monkeypatch.setattr(stock, "sampler_argmax", lambda logits: logits.argmax(1))  # needs no nvcc
    logits = random_logits(len(requests))
    tokens, found = call(TokendrawSampler(), requests, logits)
    _, due = call(stock.Sampler(), requests, logits)
    assert found.next_token_logits.equal(logits)
    for field in ("top_logprobs_val", "token_ids_logprobs_val", "token_ids_logprobs_idx"):
        own, other = (getattr(output, f"next_token_{field}") for output in (found, due))
        assert (own is None) == (other is None)
        for row, due_row in zip(
            *(lists([] if x is None else x) for x in (own, other)), strict=True
        ):
            assert row == pytest.approx(due_row, abs=1e-4)
    if due.next_token_top_logprobs_idx is not None:
        own, other = (lists(output.next_token_top_logprobs_idx) for output in (found, due))
        assert [row[:70] for row in own] == [row[:70] for row in other]

    named = [
        request | {"return_logprob": True, "token_ids_logprob": [token]}
        for request, token in zip(requests, tokens.tolist(), strict=True)
    ]
    chosen = call(stock.Sampler(), named, logits)[1].next_token_token_ids_logprobs_val
    torch.testing.assert_close(found.next_token_logprobs, torch.cat(chosen), atol=1e-4, rtol=0)


def test_a_list_longer_than_the_allowed_tokens_is_filled_with_others_as_in_sglang(ours):
    logits = torch.full((1, VOCAB), -math.inf, device=DEVICE)
    logits[0, [1, 900]] = torch.tensor([0.0, 1.0], device=DEVICE)
    requests = [LOGPROBS | {"token_ids_logprob": [5]}]
    found, due = (call(sampler, requests, logits)[1] for sampler in (ours, stock.Sampler()))
    (ids,) = lists(found.next_token_top_logprobs_idx)
    assert ids[:2] == [900, 1] and len(set(ids)) == 4 and min(ids) >= 0
    for field in ("next_token_top_logprobs_val", "next_token_token_ids_logprobs_val"):
        torch.testing.assert_close(getattr(found, field)[0], getattr(due, field)[0])


@pytest.mark.parametrize("target", [None, "fsdp"])
def test_deterministic_mode_keeps_the_very_bits_of_sglangs_logprobs(ours, target):
    requests, logits = [LOGPROBS | {"temperature": 0.7, "top_p": 0.9}] * 3, random_logits(3)
    found = []
    for sampler in (ours, stock.Sampler()):
        sampler.enable_deterministic, sampler.rl_on_policy_target = True, target
        found.append(lists(call(sampler, requests, logits)[1].next_token_top_logprobs_val))
    assert found[0] == found[1]


def test_masks_are_sglangs(ours):
    requests = [
        row | ({} if row["top_k"] < 0 else MASK if index % 2 else {"return_sampling_mask": True})
        for index, row in enumerate(random_settings(60))
    ]
    requests.append(MASK | {"top_k": 4096, "temperature": 2})
    logits = random_logits(len(requests))
    tokens, output = call(ours, requests, logits)
    found = output.sampling_mask_output
    due = call(stock.Sampler(), requests, logits)[1].sampling_mask_output
    assert found.lengths.equal(due.lengths) and found.lengths[-1] == VOCAB
    assert found.statuses.equal(due.statuses) and output.next_token_logprobs is None
    torch.testing.assert_close(found.support_logprobs, due.support_logprobs, atol=1e-4, rtol=0)
    masked = [row for row, request in enumerate(requests) if "return_sampling_mask" in request]
    for place, (row, length) in enumerate(zip(masked, due.lengths.tolist(), strict=True)):
        ids, due_ids = (masks.token_ids[place, :length].tolist() for masks in (found, due))
        assert ids[:300] == due_ids[:300] and set(ids) == set(due_ids)
        kept = (logits[row, ids] / (requests[row]["temperature"] or 1)).log_softmax(0)
        assert abs(found.selected_logprobs[place] - kept[ids.index(tokens[row])]) < 1e-4


def test_a_row_with_a_nan_has_an_invalid_mask_and_harms_no_other(ours):
    logits = random_logits(2)
    logits[0, 7] = math.nan
    tokens, output = call(ours, [MASK | LOGPROBS | {"top_k": 1}] * 2, logits)
    assert tokens.tolist() == [0, logits[1].argmax()]
    statuses = [SamplingMaskStatus.INVALID, SamplingMaskStatus.OK]
    assert output.sampling_mask_output.statuses.tolist() == statuses
    assert output.next_token_top_logprobs_idx.min() >= 0


def test_a_temperature_past_float32_draws_among_the_allowed_tokens(ours):
    logits = torch.full((64, VOCAB), -math.inf, device=DEVICE)
    logits[:, 5], logits[:, 6] = 0, 50
    with pytest.warns(RuntimeWarning, match="overflow"):
        tokens, _ = call(
            ours, [{"temperature": 1e39, "sampling_seed": n} for n in range(64)], logits
        )
    assert set(tokens.tolist()) == {5, 6}


def test_an_idle_batch_gets_no_tokens(ours):
    assert call(ours, [], random_logits(0))[0].shape == (0,)
