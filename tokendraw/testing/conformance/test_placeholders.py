"""A prompt's id past the vocabulary counts as a position, and matches no token."""

import pytest

from .. import marks, oracle, recipes
from ..engine import Engine
from ..setups import VOCAB

IMAGE, OTHER = VOCAB, 2**31 + 5
_EQUAL = [0] * 4

needs = pytest.mark.tokendraw_capability


@needs("penalties", optional=True)
def test_a_placeholder_takes_a_place_in_the_window_and_is_not_penalised(subject):
    engine = Engine(subject)
    logits = [-1] * VOCAB
    slots = engine.add_copies([0, IMAGE, -1, 1, OTHER], repetition_penalty=4, penalty_window=3)
    for penalised in ({1}, {1, 2}, {2}, {2}):
        engine.expect(slots, logits, [-4 if token in penalised else -1 for token in range(VOCAB)])
        engine.feed(slots, [2])


@needs("speculation", optional=True)
def test_drafts_push_a_placeholder_out_of_the_window(subject):
    engine = Engine(subject, needs=["penalties"])
    slot = engine.add([IMAGE, 0], temperature=0, repetition_penalty=9, penalty_window=2)
    assert engine.verify([slot], [4, 3, 2], [[1, 2]]).tokens.tolist() == [[1, 2, 0]]


@needs("constraints", optional=True)
@pytest.mark.parametrize(
    ("prompt", "settings", "banned"),
    [
        ([1, IMAGE], {"no_repeat_ngram_size": 1}, {1}),
        ([IMAGE, 1, IMAGE], {"no_repeat_ngram_size": 2}, ()),
        ([1, IMAGE, 2, 1, 3, 1], {"no_repeat_ngram_size": 2}, {3}),
        ([1, IMAGE], {"banned_sequences": [[1, 2], [0, 3], [VOCAB - 1, 0]]}, ()),
    ],
)
def test_no_ban_reaches_across_a_placeholder(subject, prompt, settings, banned):
    Engine(subject).expect_kept(_EQUAL, {0, 1, 2, 3}.difference(banned), prompt=prompt, **settings)


@needs("constraints", optional=True)
def test_a_placeholder_spends_the_thinking_budget_and_splits_a_marker(subject):
    thinking = {"thinking_start_ids": [1, 2], "thinking_end_ids": [3], "thinking_budget": 1}
    engine = Engine(subject)
    slots = [
        engine.add(ids, temperature=0, **thinking) for ids in ([1, 2, IMAGE], [1, IMAGE, 2, 0])
    ]
    assert engine.advance(slots, [9, 0, 0, 0]) == [3, 0]


@needs("dry", optional=True)
@pytest.mark.parametrize(
    ("prompt", "due"),
    [
        ([1, IMAGE, 2, 3, 1, IMAGE, 2], [0, 0, 0, -1]),
        ([1, 2, IMAGE, 1, 2], _EQUAL),
        ([IMAGE, 1, IMAGE], _EQUAL),
    ],
)
def test_a_placeholder_ends_a_repeat(subject, prompt, due):
    dry = {"dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 1}
    Engine(subject).expect_effect(_EQUAL, due, prompt=prompt, **dry)


@needs("watermark", optional=True)
def test_a_context_may_have_come_before_a_placeholder_but_not_around_one(subject):
    engine, output, logits = Engine(subject, "marked-wide"), [1, 2, 3, 4, 5], recipes.flat(1, VOCAB)
    slots = [engine.add(prompt, output) for prompt in ([*output, IMAGE], [1, 2, IMAGE, 3, 4, 5])]
    levels = oracle.levels(logits[0].numpy())
    due = [marks.unmarked_token(0, 11, levels), marks.marked_token(7, output, levels)]
    assert engine.advance(slots, logits[0]) == due and due[0] != due[1]


@needs("processors")
def test_a_processor_is_not_shown_placeholders(subject):
    engine, shown = Engine(subject, "edits", features=["processors"]), []
    slot = engine.add([1, IMAGE, 2], logits_processor=lambda ids, x: (shown.append(ids), x)[1])
    engine.advance([slot], _EQUAL)
    assert [ids.tolist() for ids in shown] == [[[1, 2]]]
