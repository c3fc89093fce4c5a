import math

import numpy as np
import pytest
import torch

from tokendraw.testing import oracle
from tokendraw.testing.agreement import disagreements
from tokendraw.testing.subject import Subject
from tokendraw.testing.targets import named_target


def judge(logits, token, **settings):
    batch = Subject(named_target("reference")).batch(1, **settings)
    return disagreements(torch.tensor([logits]).float(), batch, len(logits), torch.tensor([token]))


def favouring(logits, token):
    return oracle.seed_that_draws(oracle.levels(logits), token)


def test_equal_tokens_give_no_disagreement():
    assert judge([0, -math.inf], 0) == []


@pytest.mark.parametrize(("gap", "excused"), [(5e-5, True), (2e-4, False)])
def test_a_gap_in_scores_is_measured(gap, excused):
    logits = np.log(oracle.noise(np.arange(2), oracle.keys(0))) + np.array([gap, 0])
    (found,) = judge(logits.tolist(), 1)
    assert (found.row, found.token, found.expected, found.near_tie) == (0, 1, 0, excused)
    assert found.gap == pytest.approx(gap, abs=1e-6)


@pytest.mark.parametrize("gap", [5e-5, 1e-2])
def test_a_gap_at_the_top_p_limit_is_measured_from_both_sides(gap):
    seed = favouring([0, 0], 1)
    (kept_wrongly,) = judge([0, 0], 1, top_p=0.5 - gap, seed=seed)
    (cut_wrongly,) = judge([0, 0], 0, top_p=0.5 + gap, seed=seed)
    assert [kept_wrongly.gap, cut_wrongly.gap] == pytest.approx([gap, gap], abs=1e-6)


@pytest.mark.parametrize("gap", [5e-5, 1e-2])
def test_a_gap_at_the_min_p_limit_is_measured_from_both_sides(gap):
    seed = favouring([0, -1], 1)
    (kept_wrongly,) = judge([0, -1], 1, min_p=math.exp(-1 + gap), seed=seed)
    (cut_wrongly,) = judge([0, -1], 0, min_p=math.exp(-1 - gap), seed=seed)
    assert [kept_wrongly.gap, cut_wrongly.gap] == pytest.approx([gap, gap], abs=1e-6)


def test_a_near_tie_at_min_p_may_move_the_top_p_cut():
    logits = [0, 0, -1]  # without the last token, half of the mass is ahead of the second
    settings = {"min_p": math.exp(-1 - 5e-5), "top_p": 0.45, "seed": favouring(logits, 1)}
    (found,) = judge(logits, 0, **settings)
    assert found.near_tie


def test_a_token_near_the_limit_is_not_excused_unless_it_would_win():
    (found,) = judge([0, 0], 1, top_p=0.5, seed=favouring([0, 0], 0))
    assert not found.near_tie


@pytest.mark.parametrize(
    ("logits", "token", "settings"),
    [
        ([0, 0], 1, {"temperature": 0.0}),
        ([0, 0], 1, {"top_k": 1}),
        ([0, -math.inf], 1, {}),
        ([0, 0, math.nan], 1, {}),
        ([0, 0], 1, {"slots": [-1]}),
        ([0, 0], 2, {}),
        ([0, 0], -1, {}),
    ],
)
def test_what_no_rounding_explains_has_an_infinite_gap(logits, token, settings):
    (found,) = judge(logits, token, seed=favouring([0, 0], 1), **settings)
    assert found.gap == math.inf
