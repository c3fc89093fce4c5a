"""V2's own step, without vLLM: `.ci/vllm` holds the same code to real engines."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tokendraw

pytest.importorskip("triton")

from tokendraw.integrations.vllm.v2_requests import Arrival, Requests
from tokendraw.integrations.vllm.v2_step import Step, masks_by_slot

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB, SLOTS, DRAFTS = 100, 4, 2
UNSET = {
    "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0,
    "frequency_penalty": 0.0, "presence_penalty": 0.0, "logit_bias": None, "min_tokens": 0,
    "allowed_token_ids": None, "bad_words_token_ids": None, "all_stop_token_ids": {0},
    "logprobs": None, "logprob_token_ids": None, "max_tokens": 8, "structured_outputs": None,
}  # fmt: skip


class Runner:
    def __init__(self, mode="raw_logprobs", features=()):
        config = tokendraw.SamplerConfig(
            vocab_size=VOCAB, max_requests=SLOTS, max_drafts=DRAFTS, max_history=32, dtypes=[],
            features=["penalties", "bias", "constraints", "logprobs", "speculation", *features],
            logprobs_mode=f"vllm:{mode}", max_logprobs=40,
        )  # fmt: skip
        self.requests = Requests(config, DEVICE, lookahead=3)
        self.step, self.lengths = Step(config, self.requests.settings), {}

    def add(self, slot, prompt, **settings):
        params = SimpleNamespace(**UNSET | settings)
        self.requests.add(slot, Arrival(params, 7, prompt, len(prompt), {}))
        self.requests.send()
        self.lengths[slot] = len(prompt)

    def run(self, logits, drafts, *, unfinished=(), invalid=None):
        """`drafts` lists those of each slot in the batch."""
        slots = np.array(list(drafts))
        ints = [[0, *np.cumsum([len(own) + 1 for own in drafts.values()])]]
        ints += [[self.lengths[slot] + len(own) for slot, own in drafts.items()]]
        ints += [[token for own in drafts.values() for token in (0, *own)]]
        ints += [[99 * (slot in unfinished) for slot in range(SLOTS)]]
        starts, lengths, inputs, prefill = (torch.tensor(v, device=DEVICE).int() for v in ints)
        batch = SimpleNamespace(
            num_reqs=len(slots), idx_mapping=torch.tensor(slots, device=DEVICE), seq_lens=lengths,
            cu_num_logits=starts, has_prefill=bool(unfinished), input_ids=inputs,
            logits_indices=torch.arange(len(inputs), device=DEVICE),
        )  # fmt: skip
        needs, logits = self.requests.needs(slots), logits.expand(len(inputs), -1).to(DEVICE)
        invalid = invalid and torch.tensor(invalid, device=DEVICE)
        outputs = self.step(logits, batch, prefill, needs, any(drafts.values()), invalid)
        finished = np.where(np.isin(slots, unfinished), -1, slots)
        self.requests.commit(needs, finished, outputs.sampled, outputs.num_sampled)
        counts = outputs.num_sampled.tolist()
        for slot, count in zip(drafts, counts, strict=True):
            self.lengths[slot] += count
        return [row[:n] for row, n in zip(outputs.sampled.tolist(), counts, strict=True)], outputs

    def is_ours(self, slot, length):
        lengths = self.requests.needs(np.array([slot])).lengths
        return lengths is None or lengths[0][0] <= length <= lengths[1][0]


FALLING = -torch.arange(VOCAB).float()[None]
COUNTING = {"temperature": 0, "presence_penalty": 500.0}  # draws 0, 1, 2 and so on from FALLING


def test_a_seed_draws_at_the_requests_position_under_either_sampler():
    runner, logits = Runner(), FALLING / 50
    runner.add(2, [5] * 9, top_p=0.9)
    runner.add(0, [5], logprobs=0)
    due = [tokendraw.sample(logits, top_p=0.9, seed=7, step=s).tokens.tolist() for s in (9, 10)]
    assert [runner.run(logits, {2: []})[0][0], runner.run(logits, {0: [], 2: []})[0][1]] == due


def test_drafts_are_accepted_while_they_are_drawn_and_then_join_the_history():
    runner = Runner()
    for slot in range(SLOTS):
        runner.add(slot, [VOCAB + 5, -200], **COUNTING)  # an image's placeholders
    drafts = {3: [0, 1], 0: [0, 7], 1: [], 2: [-1, 1]}
    texts, outputs = runner.run(FALLING, drafts)
    assert (texts, outputs.num_rejected.tolist()) == ([[0, 1, 2], [0, 1], [0], [0]], [0, 1, 0, 2])
    assert runner.run(FALLING, {3: [], 0: [], 1: [], 2: []})[0] == [[3], [2], [1], [1]]
    assert runner.run(FALLING, {1: [2, 3]}, invalid=[False, False, True])[0] == [[2, 3]]


def test_an_unfinished_prefill_gives_no_token_and_a_failed_row_gives_token_0():
    runner = Runner()
    for slot in (0, 1):
        runner.add(slot, [50], **COUNTING)
    texts, outputs = runner.run(FALLING * math.nan, {0: [], 1: []}, unfinished=[0])
    assert (texts, outputs.num_rejected.tolist()) == ([[], [0]], [0, 0])
    assert runner.run(FALLING, {0: [], 1: []})[0] == [[0], [1]]


def test_short_lists_of_logprobs_are_filled_up_with_other_ids():
    runner = Runner("processed_logits")
    runner.add(0, [1], allowed_token_ids=[33, 1], temperature=0, logprobs=36)
    runner.add(1, [1], temperature=0, logprob_token_ids=[9, 4], logprobs=2)
    ids, scores, ranks = runner.run(FALLING, {0: [], 1: []})[1].logprobs
    assert ids[0].tolist() == [1, 1, 33, 0, *range(2, 33), 34, 35]
    assert scores[0].tolist() == [-1, -1, -33] + [-math.inf] * 34
    assert (ids[1, :3].tolist(), scores[1, :4].tolist()) == ([0, 9, 4], [0, -9, -4, -math.inf])
    assert ranks.tolist() == [1, 1]


def test_each_accepted_token_gets_its_mask():
    runner = Runner("processed_logprobs", ["masks"])
    for slot in (0, 1):
        runner.add(slot, [50], top_k=1, presence_penalty=500.0)
    _, outputs = runner.run(FALLING, {0: [0, 9], 1: []})
    first_rows = torch.tensor([0, 3], device=DEVICE)
    ids, _, counts = masks_by_slot(outputs.masks, 1, first_rows, outputs.num_sampled, DRAFTS + 1)
    assert (counts.tolist(), ids[counts > 0].tolist()) == ([1, 1, 0, 1, 0, 0], [[0], [1], [0]])


@pytest.mark.parametrize(
    ("settings", "ours", "not_ours"),
    [
        ({"logprobs": -1}, None, 3),
        ({"logprobs": 41}, None, 3),
        ({"bad_words_token_ids": [[5, 6, 7]]}, None, 3),
        ({"bad_words_token_ids": [[5, 7]]}, 3, None),
        ({"min_tokens": 4, "structured_outputs": "a grammar"}, 10, 9),
        ({"presence_penalty": 1.0, "max_tokens": 500}, 32, 33),
        ({"max_tokens": 500}, 400, None),
    ],
)
def test_what_would_mean_something_else_or_not_fit_is_left_to_vllm(settings, ours, not_ours):
    runner = Runner()
    runner.add(1, [4, 5, 6], **settings)
    assert ours is None or runner.is_ours(1, ours)
    assert not_ours is None or not runner.is_ours(1, not_ours)
    runner.add(1, [4])
    assert runner.is_ours(1, 1)
