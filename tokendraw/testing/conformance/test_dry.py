import pytest

from ..engine import Engine

pytestmark = pytest.mark.tokendraw_capability("dry", optional=True)

# The ending 7 8 9 has come before: in full ahead of a 0, as 8 9 ahead of a 1, as 9 ahead of a 2.
_HISTORY = {"prompt": [7, 8, 9, 0, 9, 0, 8], "output": [9, 1, 9, 2, 7, 8, 9]}
_DRY = {"dry_multiplier": 0.5, "dry_base": 3, **_HISTORY}


def test_dry_grows_with_the_longest_repeat_that_a_token_would_extend(subject):
    engine = Engine(subject)
    engine.expect_effect([0] * 4, [-1.5, -0.5, 0, 0], **_DRY)
    engine.expect_effect([0] * 4, [-4.5, -1.5, -0.5, 0], dry_allowed_length=1, **_DRY)


def test_a_repeat_ends_at_the_edge_of_the_window(subject):
    Engine(subject).expect_effect([0] * 4, [-0.5, -0.5, 0, 0], dry_window=13, **_DRY)


def test_a_breaker_ends_a_repeat_and_is_never_penalised(subject):
    Engine(subject).expect_effect([0] * 4, [-0.5, 0, 0, 0], dry_breaker_ids=[7, 1], **_DRY)


@pytest.mark.parametrize(("pair", "loss"), [((5, 6), 0), ((4, 6), 4), ((5, 4), 4), ((6, 5), 4)])
def test_a_breaker_of_several_tokens_ends_a_repeat_only_if_it_is_whole(subject, pair, loss):
    history, dry = [1, *pair, 2, 3, 0, 1, *pair, 2], {"dry_multiplier": 1, "dry_base": 2}
    Engine(subject, needs=["dry_sequences"]).expect_effect(
        [0] * 4, [0, 0, 0, -loss], output=history, dry_breaker_sequences=[(5, 6)], **dry
    )


def test_a_repeat_begins_after_the_latest_breaker_sequence(subject):
    engine, unused = Engine(subject, needs=["dry_sequences"]), [(9, 9, 9)] * 126
    for sequences, due in (  # in one slot, so that what an earlier list left there must not count
        ([(7, 8), *unused, (2, 7, 8, 9)], [0, 0, 0, 0]),
        ([(2, 7), (7, 8)], [-0.5, -0.5, -0.5, 0]),
        ([(2, 7), (1,)], [-1.5, 0, -0.5, 0]),
        ([], [-4.5, -1.5, -0.5, 0]),
    ):
        breakers = {"dry_breaker_sequences": sequences, "dry_allowed_length": 1}
        engine.expect_effect([0] * 4, due, **breakers, **_DRY)


def test_a_breaker_sequence_may_begin_before_the_latest_64_tokens(subject):
    breaker, run = list(range(10, 42)), [1] * 63
    dry = {"dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 62}
    history = [*breaker, *run, 2, *breaker, *run]
    Engine(subject, needs=["dry_sequences"]).expect_effect(
        [0] * 3, [0, -1, -2], output=history, dry_breaker_sequences=[breaker], **dry
    )


def test_a_repeat_may_overlap_itself_and_counts_as_64_tokens_at_most(subject):
    engine = Engine(subject)
    slots = engine.add_copies([], [1] * 64, dry_multiplier=1, dry_base=2, dry_allowed_length=62)
    engine.expect(slots, [0, 0], [0, -2])
    engine.feed(slots, [1] * 2)
    engine.expect(slots, [0, 0], [0, -4])


def test_dry_comes_after_the_repetition_penalty(subject):
    request = {"output": [1, 1, 1], "dry_multiplier": 1, "repetition_penalty": 2}
    Engine(subject, needs=["penalties"]).expect_effect([0, 3], [0, 0.5], **request)
