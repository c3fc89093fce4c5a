import pytest
import torch

from ... import Status
from ..engine import Engine

pytestmark = pytest.mark.tokendraw_capability("penalties", optional=True)


def test_repetition_divides_a_positive_logit_and_multiplies_a_negative_one(subject):
    Engine(subject).expect_effect(
        {0: 2, 1: -1, 2: 0, 70: 1, 202: 3},
        {0: 1, 1: -2, 2: 0, 70: 1, 202: 1.5},
        prompt=[0, 2, 202],
        output=[1, 1, 202],
        repetition_penalty=2,
    )


def test_frequency_and_presence_count_the_output_only(subject):
    engine, history = Engine(subject), {"prompt": [0, 0, 1], "output": [1, 2, 2, 2]}
    engine.expect_effect([0] * 4, [0, -0.5, -1.5, 0], frequency_penalty=0.5, **history)
    engine.expect_effect([0] * 4, [0, 0.5, 0.5, 0], presence_penalty=-0.5, **history)
    engine.expect_effect([2, 1.5], [0], prompt=[0], presence_penalty=1, temperature=0)


def test_repetition_comes_before_frequency_and_presence_and_all_before_temperature(subject):
    penalties = {"repetition_penalty": 2, "frequency_penalty": 0.25, "presence_penalty": 1}
    Engine(subject).expect_effect([1, 0], [-2, 0], output=[0, 0], temperature=0.5, **penalties)


def test_filters_see_the_penalised_logits(subject):
    request = {"output": [0], "presence_penalty": 5, "top_k": 2}
    Engine(subject).expect_effect({0: 3, 64: 1, 130: 0}, {64: 1, 130: 0}, **request)


def test_a_placeholder_in_the_history_is_no_token(subject):
    logits, due = {2: 1, 3: 1, 202: 1}, {2: 0.5, 3: 1, 202: 1}
    Engine(subject).expect_effect(logits, due, output=[2, -1], repetition_penalty=2)


def test_a_penalty_sees_every_committed_token(subject):
    engine = Engine(subject)
    slots = engine.add_copies([0], frequency_penalty=0.5, repetition_penalty=2)
    engine.feed(slots, [130, 1, 130])
    engine.expect(slots, {0: 1, 1: 1, 2: 1, 130: 1}, {0: 0.5, 1: 0, 2: 1, 130: -0.5})


def test_a_growing_history_turns_greedy_decoding_to_each_token_in_turn(subject):
    engine, steps = Engine(subject, "edits"), subject.size(50, emulated=4)
    slot = engine.add(temperature=0, frequency_penalty=1)
    logits = {0: 0.5, 64: 0.25, 202: 0}
    tokens = [engine.advance([slot], logits)[0] for _ in range(steps)]
    assert tokens == ([0, 64, 202] * steps)[:steps]


def test_a_window_forgets_tokens_of_the_prompt_and_of_the_output(subject):
    engine = Engine(subject)
    slots = engine.add_copies(
        [3, 0, 1, 0], [2], penalty_window=4, repetition_penalty=2, frequency_penalty=0.25
    )
    engine.expect(slots, [1] * 5, [0.5, 0.5, 0.25, 1, 1])
    engine.feed(slots, [4, 4])  # the window is 0 | 2 4 4: the first 0 has left, but not the second
    engine.expect(slots, [1] * 5, [0.5, 1, 0.25, 1, 0])
    engine.feed(slots, [1, 1, 1])
    engine.expect(slots, [1] * 5, [1, -0.25, 1, 1, 0.25])


@pytest.mark.parametrize("count", [2**15 - 2, 2**16 - 2])
def test_a_count_may_pass_16_bits(subject, count):
    engine = Engine(subject, max_history=2**17, max_requests=4)
    slots = engine.add_copies([70], [70] * count, frequency_penalty=1, presence_penalty=2)
    engine.feed(slots, [70] * 4)
    engine.expect(slots, {0: 0, 70: count + 6}, {0: 0, 70: 0})


@pytest.mark.parametrize("count", [2**15 - 1, 2**16])
def test_a_count_may_pass_16_bits_both_ways_within_a_window(subject, count):
    engine = Engine(subject, max_history=2**17, max_requests=4)
    slots = engine.add_copies(
        [], [1, 1] + [70] * count, frequency_penalty=1, penalty_window=count + 2
    )
    engine.feed(slots, [70, 70])
    engine.expect(slots, {1: 0, 70: count + 2}, {1: 0, 70: 0})
    engine.feed(slots, [1] * 5)
    engine.expect(slots, {1: 5, 70: count - 3}, {1: 0, 70: 0})


def test_a_fork_and_a_resumed_request_have_the_history_of_the_original(subject):
    engine = Engine(subject)
    parents = engine.add_copies([0], frequency_penalty=1, repetition_penalty=2)
    engine.feed(parents, [1, 1])
    children = [engine.fork(slot, sample_index=3) for slot in parents]
    resumed = engine.add_copies([0], [1, 1], frequency_penalty=1, repetition_penalty=2)
    engine.feed(parents, [2])
    engine.expect(children + resumed, [2, 4, 2], [1, 0, 2])
    engine.expect(parents, [2, 4, 2], [1, 0, 0])


def test_a_full_history_makes_only_the_requests_that_read_it_invalid(subject):
    engine = Engine(subject)
    output = [0] * (engine.config.max_history - 1)
    slots = [engine.add([], output, temperature=0, presence_penalty=p) for p in (9, 0)]
    engine.feed(slots, [1])
    assert engine.advance(slots, [3, 2, 1]) == [2, 0]
    result = engine.sample(slots, torch.zeros(engine.config.vocab_size))
    assert result.status.tolist() == [Status.INVALID, Status.OK]
