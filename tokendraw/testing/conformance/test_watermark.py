from math import inf

import numpy as np
import pytest
import torch

from ...interface.noise import Purpose
from .. import marks, oracle, recipes
from ..compilers import compilations
from ..engine import Engine
from ..marks import VECTORS, marked_token, unmarked_token
from ..setups import VOCAB

pytestmark = pytest.mark.tokendraw_capability("watermark", optional=True)

_FLAT = recipes.flat(1, VOCAB)[0]
_LEVELS = oracle.levels(_FLAT.numpy())
_SETUP_OF_WIDTH = {4: "marked-always", 5: "marked-wide"}


def _context(output, width):
    return ([-1] * width + list(output))[-width:]


@pytest.mark.parametrize(
    "case",
    [case for case in VECTORS["sample"] if len(case["contexts"][0]) in _SETUP_OF_WIDTH],
    ids=lambda case: f"key {int(case['key'], 16)}, alpha {case['alpha']}, T {case['temperature']}",
)
def test_marked_tokens_are_those_of_vllm(subject, case):
    setup = _SETUP_OF_WIDTH[len(case["contexts"][0])]
    engine = Engine(subject, setup, marks={"key": int(case["key"], 16), "alpha": case["alpha"]})
    rows = subject.size(6, emulated=2)
    slots = [
        engine.add([7, 7], context, seed=seed, temperature=case["temperature"])
        for seed, context in enumerate(case["contexts"][:rows])
    ]
    logits = [-inf if logit is None else logit for logit in case["logits"]]
    assert engine.advance(slots, logits) == case["tokens"][:rows]


@pytest.mark.parametrize("case", VECTORS["generate"], ids=lambda case: f"alpha {case['alpha']}")
def test_a_marked_text_is_that_of_vllm(subject, case):
    chosen = {"key": int(case["key"], 16), "alpha": case["alpha"]}
    engine, due = Engine(subject, "marked-always", marks=chosen), case["tokens"]
    due = due[: subject.size(len(due), emulated=3)]
    slot = engine.add([1, 2, 3], seed=None)
    assert [engine.advance([slot], [0] * case["vocab"])[0] for _ in due] == due


def _expect_skips(subject, engine, prompt, output, skipped):
    """Each position is a request that was resumed there."""
    watermark = engine.config.watermark
    positions = subject.size(range(len(output)), emulated=[skipped[0] - 1, *skipped[-2:]])
    positions = [position % len(output) for position in positions]
    slots = [engine.add(prompt, output[:position], seed=5) for position in positions]
    for position, token in zip(positions, engine.advance(slots, _FLAT), strict=True):
        context = _context(output[:position], watermark.context_width)
        marked = marked_token(watermark.key, context, _LEVELS)
        unmarked = unmarked_token(5, len(prompt) + position, _LEVELS)
        assert marked != unmarked
        assert token == (unmarked if position in skipped else marked), f"position {position}"


@pytest.mark.parametrize(
    "case",
    [case for case in VECTORS["context_and_skip"] if case["scope"] == "single_turn"],
    ids=lambda case: f"history {case['max_history']}",
)
def test_a_context_that_came_earlier_in_the_output_is_left_unmarked(subject, case):
    engine = Engine(subject, "marked", marks={"alpha": None, "max_history": case["max_history"]})
    _expect_skips(subject, engine, case["prompt"], case["output"], case["skipped"])


@pytest.mark.parametrize(("history", "repeats"), [(None, [6, 11]), (5, [11])])
def test_the_scope_all_skips_the_opening_and_the_contexts_of_the_prompt(subject, history, repeats):
    engine = Engine(subject, "marked-wide", marks={"max_history": history})
    run = [1, 2, 3, 4, 5]
    _expect_skips(subject, engine, [*run, 8], [9, *run, *run, 0], [0, 1, 2, 3, 4, *repeats])


def test_the_scope_none_marks_a_repeated_context(subject):
    engine = Engine(subject, "marked-always")
    assert engine.advance([engine.add([], [3] * 9)], _FLAT) == [marked_token(42, [3] * 4, _LEVELS)]


def test_alpha_is_the_share_of_the_second_key_by_a_coin_of_its_own(subject):
    engine, seeds = Engine(subject, "marked"), range(subject.size(48, emulated=4))
    keys = [marks.derived_key(2**63 + 5, label) for label in (b"key_a", b"key_b")]
    tokens = [marked_token(key, [-1, 4], _LEVELS) for key in keys]
    due = [tokens[marks.coin(seed, 1, Purpose.WATERMARK_KEY) < 0.4] for seed in seeds]
    assert len(set(due)) == 2
    assert engine.advance([engine.add([], [4], seed=seed) for seed in seeds], _FLAT) == due


def test_a_row_that_opts_out_or_is_skipped_samples_as_usual_and_greedy_stays_greedy(subject):
    engine = Engine(subject, "marked-always")
    slots = [engine.add(watermark=False), engine.add(), engine.add(temperature=0), engine.add()]
    skip = torch.tensor([False, True, False, False])
    unmarked, marked = unmarked_token(0, 0, _LEVELS), marked_token(42, [-1] * 4, _LEVELS)
    due = [unmarked, unmarked, int(_FLAT.argmax()), marked]
    assert engine.advance(slots, _FLAT, watermark_skip=skip) == due


@pytest.mark.parametrize(
    "settings", [{"top_k": 20}, {"top_p": 0.3}, {"min_p": 0.8, "temperature": 2}], ids=str
)
def test_the_mark_chooses_among_what_the_filters_keep(subject, settings):
    engine = Engine(subject, "marked-always")
    with np.errstate(divide="ignore"):
        levels = np.log(oracle.probabilities(_FLAT.numpy(), **settings))
    outputs = [[token] for token in range(subject.size(24, emulated=1))]
    due = [marked_token(42, _context(output, 4), levels) for output in outputs]
    assert engine.advance([engine.add([], output, **settings) for output in outputs], _FLAT) == due


def test_a_rotated_key_marks_new_requests_only(subject):
    engine = Engine(subject, "marked-always")
    running = engine.add()
    engine.table.rotate_watermark_key(2**64 - 1)
    due = [marked_token(key, [-1] * 4, _LEVELS) for key in (42, 2**64 - 1)]
    assert engine.advance([running, engine.add()], _FLAT) == due


def test_a_users_own_function_replaces_philox(subject):
    def favour_the_sum(key, contexts, tokens):
        favourite = contexts.sum(1, keepdim=True) + key[:, :1]
        return torch.where(tokens == favourite, 0.9999, 0.5)

    engine = Engine(subject, "marked-always", marks={"prf": favour_the_sum})
    slots = [engine.add([9], [10, 20]), engine.add(watermark=False), engine.add(top_k=1)]
    due = [42 + 10 + 20 - 2, unmarked_token(0, 0, _LEVELS), int(_FLAT.argmax())]
    engine.sampler.warmup()
    with compilations() as compiled:
        assert engine.advance(slots, _FLAT) == due
    assert compiled == []
