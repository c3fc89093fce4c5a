from math import inf, nan

import pytest

from ... import Status
from ..engine import Engine

pytestmark = pytest.mark.tokendraw_capability("constraints", optional=True)

_EQUAL = [0] * 6
_THINKING = {"thinking_start_ids": [1, 2], "thinking_end_ids": [3, 4], "thinking_budget": 2}


def test_only_allowed_ids_that_are_not_banned_are_kept(subject):
    engine, logits = Engine(subject), [0] * 203
    engine.expect_kept(logits, {31, 32, 202}, allowed_token_ids=[202, 31, 32])
    engine.expect_kept(logits, {31}, allowed_token_ids=[31, 64], banned_token_ids=[64, 65])


def test_filters_see_only_what_is_not_banned(subject):
    Engine(subject).expect_kept([9, 1, 0, -1], {1, 2}, banned_token_ids=[0], top_k=2, min_p=0.1)


def test_a_ban_hides_a_nan_and_an_infinity(subject):
    Engine(subject).expect_effect([nan, inf, 1, 0], {2: 1, 3: 0}, banned_token_ids=[0, 1])


def test_a_request_with_every_token_banned_is_empty_and_does_not_advance(subject):
    engine = Engine(subject)
    slot = engine.add([4], allowed_token_ids=[1], banned_token_ids=[1])
    batch = engine.batch([slot])
    result = engine.sampler.sample(engine.place(_EQUAL, batch), batch)
    engine.table.commit(batch, result)
    assert (result.tokens.tolist(), result.status.tolist()) == ([0], [Status.EMPTY])
    assert engine.batch([slot]).steps.tolist() == [1]


def test_a_banned_sequence_bans_its_last_token_after_the_rest(subject):
    sequences = [[0], [8, 1], [7, 8, 2], [8, 7, 3], [9, 7, 8, 4]]  # the last outruns the history
    Engine(subject).expect_kept(
        _EQUAL, {3, 4, 5}, prompt=[7], output=[8], banned_sequences=sequences
    )


def test_a_banned_sequence_may_have_32_tokens(subject):
    opening = list(range(100, 131))
    sequences = [[*opening, 0], [99, *opening[1:], 1]]
    Engine(subject).expect_kept([0] * 3, {1, 2}, output=[5, *opening], banned_sequences=sequences)


@pytest.mark.parametrize(("size", "banned"), [(1, {0, 1, 2, 3, 4}), (2, {2, 4}), (3, {2}), (4, ())])
def test_no_ngram_of_the_prompt_or_the_output_is_repeated(subject, size, banned):
    history = {"prompt": [0, 1, 2, 3], "output": [1, 4, 0, 1]}
    kept = set(range(6)).difference(banned)
    Engine(subject).expect_kept(_EQUAL, kept, no_repeat_ngram_size=size, **history)


def test_stop_ids_are_held_back_until_the_output_has_min_tokens(subject):
    engine = Engine(subject)
    slots = engine.add_copies([5, 5, 5], [5], min_tokens=2, stop_token_ids=[0, 2])
    engine.expect(slots, [0] * 4, {1: 0, 3: 0})
    engine.feed(slots, [5])
    engine.expect(slots, [0] * 4, [0] * 4)


def test_a_spent_thinking_budget_forces_the_end_marker_and_then_lets_go(subject):
    engine = Engine(subject)
    slot = engine.add([0, 1, 2], [5], temperature=0, **_THINKING)
    assert [engine.advance([slot], [9, 0, 0])[0] for _ in range(4)] == [0, 3, 4, 0]


def test_a_thinking_budget_counts_from_the_latest_start_marker(subject):
    engine = Engine(subject)
    outputs = [[2, 1, 5, 5, 5], [1, 2, 5, 5, 3, 4, 1, 2, 5], [1, 2, 3, 4, 1, 2, 5, 5]]
    slots = [engine.add([], output, temperature=0, **_THINKING) for output in outputs]
    assert engine.advance(slots, [9, 0, 0]) == [0, 0, 3]


def test_a_thinking_message_is_forced_ahead_of_the_end_marker(subject):
    engine = Engine(subject, needs=["thinking_message"])
    thinking = {"thinking_start_ids": [10], "thinking_end_ids": [11], "thinking_budget": 4}
    slots = [
        engine.add([10], output, temperature=0, thinking_message_ids=message, **thinking)
        for output, message in (([5] * 3, [7, 8]), ([5, 5, 11], [7, 8]), ([5] * 3, []))
    ]
    spent, ended, silent = zip(*(engine.advance(slots, [9, 0]) for _ in range(5)), strict=True)
    assert (spent, ended, silent) == ((0, 7, 8, 11, 0), (0,) * 5, (0, 11, 0, 0, 0))


def test_the_longest_thinking_message_goes_on_from_what_is_written(subject):
    engine, message = Engine(subject, needs=["thinking_message"]), [7] * 95 + [8]
    end = list(range(20, 52))
    closing, thinking = message + end, _THINKING | {"thinking_end_ids": end, "temperature": 0}
    written = [0, 70, 95, 96, 127]
    slots = [
        engine.add([1, 2, 5, 5], closing[:done], thinking_message_ids=message, **thinking)
        for done in written
    ]
    assert engine.advance(slots, [9, 0]) == [closing[done] for done in written]
    engine.remove(slots)
    assert engine.advance([engine.add([1, 2, 5, 5], **thinking)], [9, 0]) == [20]


def test_a_reused_slot_keeps_nothing_of_its_last_request(subject):
    engine = Engine(subject, needs=["penalties"])
    settings = {
        "allowed_token_ids": [0, 1],
        "banned_sequences": [[2, 3]],
        "frequency_penalty": 1,
        "min_tokens": 9,
        "stop_token_ids": [4],
    }
    old = engine.add_copies([0], [1, 1], **settings)
    late = engine.batch(old)
    result = engine.sampler.sample(engine.place(_EQUAL, late), late)
    engine.remove(old)
    new = engine.add_copies([2], presence_penalty=2, banned_token_ids=[5])
    assert new == old
    engine.table.commit(late, result)
    engine.expect(new, _EQUAL, [0] * 5)
