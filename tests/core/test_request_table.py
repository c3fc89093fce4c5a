"""The table on its own, with results made by hand, under each backend's way to commit."""

import numpy as np
import pytest
import torch

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SampleResult, SamplingParams, Status

CONFIG = SamplerConfig(vocab_size=100, max_requests=3, max_rows=4)
PENALISED = SamplerConfig(vocab_size=100, max_requests=3, features=["penalties"], max_history=4)
PLAIN = SamplingParams()
NO_REPEATS = SamplingParams(temperature=0, presence_penalty=1000)


@pytest.fixture(params=["portable", "cpu"])
def make_table(request):
    return lambda config=CONFIG: RequestTable(config, "cpu", backend=request.param)


@pytest.fixture
def table(make_table):
    return make_table()


def drawn(*statuses):
    status = torch.tensor(statuses, dtype=torch.int32)
    return SampleResult(tokens=torch.zeros(len(status), dtype=torch.int64), status=status)


def steps(table, *slots):
    return table.batch(slots).steps.tolist()


def advance(table, *slots):
    """One step on logits that prefer the lowest id."""
    batch, logits = table.batch(slots), -torch.arange(100.0).expand(len(slots), -1)
    sampler = tokendraw.create_sampler("cpu", table.config, backend="reference")
    table.commit(batch, result := sampler.sample(logits, batch))
    return result


def test_slots_are_handed_out_lowest_first_and_a_full_table_says_so(table):
    assert [table.add(PLAIN) for _ in range(3)] == [0, 1, 2]
    for admit in (lambda: table.add(PLAIN), lambda: table.fork(0, sample_index=1)):
        with pytest.raises(ValueError, match="all max_requests=3 slots are in use"):
            admit()
    table.remove(2)
    table.remove(1)
    assert (len(table), 0 in table, 1 in table) == (1, True, False)
    assert table.add(PLAIN) == 1


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_the_step_counts_the_prompt_and_output_without_placeholders(table, kind):
    assert steps(table, table.add(PLAIN, kind([5, -1, 7]), kind([99]))) == [3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"top_p": 0.9},), "must be a SamplingParams"),
        ((SamplingParams(logprobs=1),), "logprobs needs the feature 'logprobs'"),
        ((PLAIN, [1, -2]), r"prompt_ids\[1\]=-2"),
        ((PLAIN, [], [1, 100]), r"output_ids\[1\]=100"),
        ((PLAIN, [], [-2]), r"output_ids\[0\]=-2"),
        ((PLAIN, [[1, 2]]), "prompt_ids must be a flat sequence"),
        ((PLAIN, [[1, 2], [3]]), "prompt_ids must be a flat sequence"),
        ((PLAIN, [1.0]), "prompt_ids must be a flat sequence"),
        ((PLAIN, "text"), "prompt_ids must be a flat sequence"),
        ((NO_REPEATS, [1] * 5), "max_history=4"),
    ],
)
def test_a_refused_request_takes_no_slot_and_no_random_number(make_table, arguments, message):
    table, random_state = make_table(PENALISED), torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        table.add(*arguments)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (len(table), table.add(PLAIN)) == (0, 0)


@pytest.mark.parametrize("slot", [1, 3, 4, -2, -4, 2**70, 0.0, True, False, None])
def test_a_slot_that_holds_no_request_is_refused_everywhere(table, slot):
    table.add(PLAIN)
    for use in (table.remove, lambda s: table.fork(s, sample_index=1), lambda s: table.batch([s])):
        with pytest.raises(ValueError, match="slot"):
            use(slot)
    assert len(table) == 1


def test_a_batch_needs_a_list_of_at_most_max_rows_slots(table):
    slot = table.add(PLAIN)
    with pytest.raises(ValueError, match="max_rows=4"):
        table.batch([slot] * 5)
    for slots in (slot, torch.tensor(slot), [[slot]], torch.tensor([[slot]])):
        with pytest.raises(ValueError, match="slot"):
            table.batch(slots)


def test_commit_skips_failed_masked_and_padding_rows_and_advances_the_batch(table):
    slots = [table.add(PLAIN, [0] * length) for length in (10, 20, 30)]
    batch = table.batch([*slots, -1])
    table.commit(batch, drawn(0, Status.NAN, 0, 0), torch.tensor([True, True, False, True]))
    assert steps(table, *slots) == batch.steps[:3].tolist() == [11, 20, 30]


def test_a_slot_that_is_listed_twice_advances_once(table):
    slot = table.add(PLAIN)
    table.commit(table.batch([slot, slot]), drawn(0, 0))
    assert steps(table, slot) == [1]


def test_an_empty_batch_commits_nothing(table):
    slot = table.add(PLAIN)
    table.commit(table.batch([]), drawn())
    assert steps(table, slot) == [0]


def test_a_late_commit_reaches_only_the_requests_that_are_still_there(table):
    batch = table.batch([table.add(PLAIN), table.add(PLAIN)])
    table.remove(0)
    assert table.add(PLAIN, [1] * 7) == 0
    table.commit(batch, drawn(0, 0))
    assert steps(table, 0, 1) == [7, 1]


def test_a_late_commit_leaves_the_history_of_the_slots_next_request_alone(make_table):
    table = make_table(PENALISED)
    late = table.batch([table.add(NO_REPEATS)])
    table.remove(0)
    table.add(NO_REPEATS)
    table.commit(late, drawn(0))
    assert advance(table, 0).tokens.tolist() == [0]


def test_the_same_list_of_slots_is_checked_and_looked_up_anew(table):
    slots = [table.add(PLAIN), table.add(PLAIN)]
    table.batch(slots).slots.fill_(-1)
    assert table.batch(slots).slots.tolist() == slots
    with pytest.raises(ValueError, match="slot=True"):
        table.batch([0, True])
    table.remove(1)
    with pytest.raises(ValueError, match="slot 1 holds no request"):
        table.batch(slots)
    table.add(PLAIN, [1] * 7)
    table.commit(table.batch(slots), drawn(0, 0))
    assert steps(table, *slots) == [1, 8]


def test_an_admission_moves_no_other_request(make_table):
    table, due = make_table(), []
    for number in range(1, 4):
        table.add(SamplingParams(top_k=number, seed=number, temperature=number), [0] * 10 * number)
        table.commit(batch := table.batch(range(number)), drawn(*[0] * number))
        due = [step + 1 for step in (*due, 10 * number)]
        assert batch.steps.tolist() == due
    for found in (batch.top_k, batch.seed[:, 0], batch.temperature):
        assert found.tolist() == [1, 2, 3]


def test_a_reused_slot_keeps_no_named_token_bias_or_count(make_table):
    features = ["logprobs", "bias", "penalties"]
    table = make_table(SamplerConfig(vocab_size=100, max_requests=1, features=features))
    for token, named in ((5, [7]), (6, [])):
        params = SamplingParams(
            logprobs=0, logprob_token_ids=named, logit_bias={token: 1}, presence_penalty=1
        )
        batch = table.batch([table.add(params, [token])])
        table.remove(0)
        assert batch.logprob_token_ids[0].max() == max(named, default=-1)
        for by_token in (batch.state.bias[0], batch.state.counts[0]):
            assert by_token.nonzero().tolist() == [[token]]


@pytest.mark.parametrize("name", ["grammar_mask", "forced_tokens", "watermark_skip"])
def test_a_batch_checks_the_tensors_that_it_is_given(table, name):
    with pytest.raises(ValueError, match=f"{name} has dtype torch.float32"):
        table.batch([-1], **{name: torch.zeros(1)})


def test_records_that_fitted_one_call_are_checked_for_another(table):
    batch, out = table.batch([-1, -1]), drawn(0, 0)
    sampler, other = (
        tokendraw.create_sampler("cpu", config, backend="reference")
        for config in (CONFIG, PENALISED)
    )
    sampler.sample(torch.zeros(2, 100), batch, out=out)
    with pytest.raises(ValueError, match="batch has 2 rows"):
        sampler.sample(torch.zeros(1, 100), batch)
    with pytest.raises(ValueError, match="out has 2 rows"):
        sampler.sample(torch.zeros(1, 100), table.batch([-1]), out=out)
    with pytest.raises(ValueError, match="need a batch from a RequestTable"):
        other.sample(torch.zeros(2, 100), batch)


def test_a_refused_commit_advances_nothing(table, make_table):
    batch = table.batch([table.add(PLAIN)])
    for arguments, message in [
        ((make_table().batch([-1]), drawn(0)), "not made by this table"),
        ((batch, drawn(0).tokens), "must be a SampleResult"),
        ((batch, drawn(0, 0)), r"must be \[1\]"),
        ((batch, drawn(0), torch.ones(1)), "must be torch.bool"),
    ]:
        with pytest.raises(ValueError, match=message):
            table.commit(*arguments)
    assert steps(table, 0) == [0]


def test_a_refilled_batch_keeps_its_tensors_and_commits_its_new_rows(table):
    first, second = table.add(PLAIN, [1]), table.add(PLAIN, [1] * 5)
    batch = table.batch([first, -1])
    slots, row_steps = batch.slots, batch.steps
    assert table.batch([-1, second], out=batch) is batch
    with pytest.raises(ValueError, match="pad with slot -1"):
        table.batch([first], out=batch)
    table.commit(batch, drawn(0, 0))
    assert (slots.tolist(), int(row_steps[1]), steps(table, first, second)) == ([-1, 1], 6, [1, 6])


def test_a_fork_copies_the_history_and_then_goes_its_own_way(make_table):
    table = make_table(PENALISED)
    parent = table.add(NO_REPEATS)
    advance(table, parent)
    child = table.fork(parent, sample_index=1)
    advance(table, parent)
    assert advance(table, parent, child).tokens.tolist() == [2, 1]


def test_a_fork_of_an_unseeded_request_draws_other_tokens(table):
    parent = table.add(SamplingParams(temperature=1e6))
    child = table.fork(parent, sample_index=0)
    texts = torch.stack([advance(table, parent, child).tokens for _ in range(8)], 1)
    assert not torch.equal(texts[0], texts[1])


def test_a_full_history_fails_its_own_row_and_loses_nothing_in_silence(make_table):
    table = make_table(PENALISED)
    slots = table.add(NO_REPEATS, [9] * 4), table.add(PLAIN, [9] * 50)
    assert advance(table, *slots).status.tolist() == [Status.OK, Status.OK]
    assert advance(table, *slots).status.tolist() == [Status.INVALID, Status.OK]
    assert steps(table, *slots) == [5, 52]


def test_manual_seed_rules_the_requests_that_have_no_seed(table):
    def seed_after(manual_seed):
        torch.manual_seed(manual_seed)
        seed = table.batch([table.add(PLAIN)]).seed[0].tolist()
        table.remove(0)
        return seed

    assert seed_after(1) == seed_after(1) != seed_after(2)


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_table_works_on_both_sides_of_inference_mode(make_table, made_inside):
    with torch.inference_mode(made_inside):
        table = make_table(PENALISED)
        batch = table.batch([table.add(NO_REPEATS)])
    with torch.inference_mode(not made_inside):
        table.commit(table.batch([table.fork(0, sample_index=1)], out=batch), drawn(0))
        assert advance(table, 0, 1).tokens.tolist() == [0, 1]
