from math import log

import pytest

from ...interface.noise import Purpose
from .. import marks
from ..engine import Engine

pytestmark = pytest.mark.tokendraw_capability("filters", optional=True)

# The entropy is 1.392, and the surprises are 0.916, 1.204, 1.897, 2.303 and 2.996.
_LOGITS = {130: log(0.4), 3: log(0.3), 64: log(0.15), 202: log(0.1), 0: log(0.05)}


@pytest.mark.parametrize("temperature", [1, 3])
def test_top_n_sigma_measures_the_finite_logits_whatever_the_temperature(subject, temperature):
    engine, logits = Engine(subject), {0: 2, 70: 4, 71: 0, 202: 6}  # sigma is sqrt(5)
    engine.expect_kept(logits, {202, 70}, top_n_sigma=1.78, temperature=temperature)
    engine.expect_kept(logits, {202, 70, 0}, top_n_sigma=1.8, temperature=temperature)


def test_top_n_sigma_is_precise_far_from_zero(subject):
    logits = [30_002, 30_004, 30_000, 30_006]
    Engine(subject).expect_kept(logits, {1, 3}, top_n_sigma=1.788)


@pytest.mark.parametrize(("share", "kept"), [(0, {3}), (0.31, {3, 130}), (0.75, {3, 130, 64})])
def test_typical_p_keeps_the_tokens_nearest_to_the_entropy(subject, share, kept):
    Engine(subject).expect_kept(_LOGITS, kept, typical_p=share)


def test_typical_p_keeps_equally_typical_tokens_together(subject):
    Engine(subject).expect_kept([log(2), *[0] * 8], range(1, 9), typical_p=0.15)


@pytest.mark.parametrize("logits", [[3.0180755, 3.0175579], [-20.0, -20.00002]])
def test_typical_p_tells_nearly_equal_tokens_apart(subject, logits):
    Engine(subject).expect_kept(logits, {0}, typical_p=0.23)


def test_epsilon_drops_tokens_below_its_probability_but_never_the_first(subject):
    engine = Engine(subject)
    engine.expect_kept(_LOGITS, {130, 3, 64}, epsilon_cutoff=0.11)
    engine.expect_kept([0, 1, 1], {1}, epsilon_cutoff=0.9)


@pytest.mark.parametrize(("eta", "kept"), [(0.055, {130, 3, 64, 202}), (0.3, {130, 3, 64})])
def test_eta_cuts_at_the_lesser_of_itself_and_its_root_over_the_perplexity(subject, eta, kept):
    Engine(subject).expect_kept(_LOGITS, kept, eta_cutoff=eta)  # at 0.055, and at 0.136


def test_each_filter_sees_the_probabilities_that_the_earlier_ones_leave(subject):
    engine = Engine(subject)
    engine.expect_kept(_LOGITS, {130, 3, 64}, top_k=3, epsilon_cutoff=0.17)  # .15 / .85 = .176
    engine.expect_kept(_LOGITS, {130}, top_p=0.6, typical_p=0.2)  # of two, the likelier is nearer


@pytest.mark.parametrize(("threshold", "kept"), [(0.14, {64, 202, 0}), (0.35, set(_LOGITS))])
def test_xtc_drops_all_but_the_last_token_that_reaches_its_threshold(subject, threshold, kept):
    Engine(subject).expect_kept(_LOGITS, kept, xtc_probability=1, xtc_threshold=threshold)


def test_xtc_keeps_the_highest_id_among_equal_tokens(subject):
    logits = {1: 0, 70: 0, 71: 0, 5: -2}
    Engine(subject).expect_kept(logits, {71, 5}, xtc_probability=1, xtc_threshold=0.2)


def test_xtc_drops_nothing_where_it_would_drop_a_spared_token(subject):
    engine, xtc = Engine(subject, needs=["xtc_spared"]), {"xtc_probability": 1}
    logits = [log(share) for share in (0.8, 0.15, 0.03, 0.02)]
    engine.expect_kept(logits, {0, 1, 2, 3}, xtc_spared_ids=[0], **xtc)
    engine.expect_kept(logits, {1, 2, 3}, **xtc)  # in the same slot
    xtc["xtc_threshold"] = 0.14
    engine.expect_kept(_LOGITS, set(_LOGITS), xtc_spared_ids=[3, *range(4, 67)], **xtc)
    engine.expect_kept(_LOGITS, {64, 202, 0}, xtc_spared_ids=[64, 0, 1], **xtc)


def test_xtc_spares_only_a_token_that_edits_and_earlier_filters_have_left(subject):
    engine = Engine(subject, needs=["xtc_spared", "constraints"])
    xtc = {"xtc_probability": 1, "xtc_threshold": 0.14, "xtc_spared_ids": [130]}
    engine.expect_kept(_LOGITS, {202, 0}, banned_token_ids=[130], **xtc)
    flat = {130: log(0.3)} | dict.fromkeys(range(5), log(0.14))
    engine.expect_kept(flat, {4}, typical_p=0.5, **xtc)  # which leaves the five equals


def test_xtc_tells_a_spared_token_from_its_equals(subject):
    engine, logits = Engine(subject, needs=["xtc_spared"]), {1: 0, 70: 0, 71: 0, 5: -2}
    xtc = {"xtc_probability": 1, "xtc_threshold": 0.2}
    engine.expect_kept(logits, set(logits), xtc_spared_ids=[70], **xtc)
    engine.expect_kept(logits, {71, 5}, xtc_spared_ids=[71], **xtc)


def test_xtc_has_a_coin_of_its_own(subject):
    engine, seeds = Engine(subject), range(subject.size(64, emulated=4))
    settings = {"xtc_probability": 0.5, "xtc_threshold": 1e-12}
    slots = [engine.add([9], seed=seed, **settings) for seed in seeds]
    due = [int(marks.coin(seed, 1, Purpose.XTC_COIN) < 0.5) for seed in seeds]
    assert engine.advance(slots, [0, -25]) == due


def test_a_greedy_row_ignores_the_filters_that_follow_temperature(subject):
    settings = {"temperature": 0, "typical_p": 0.1, "xtc_probability": 1}
    Engine(subject).expect_effect(_LOGITS, {130: 0}, **settings)
