"""A table that is copied, interrupted, or used through several batches at once."""

import copy
import itertools
import pickle
import sys
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from abuses import COPIERS, interrupted

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SampleResult, SamplingParams, Status, Watermark
from tokendraw.interface.commit import commit_with_torch

CONFIG = SamplerConfig(
    vocab_size=70,
    max_requests=4,
    max_history=32,
    max_drafts=2,
    features=["penalties", "bias", "speculation"],
)
EDITED = SamplingParams(
    temperature=1.5, seed=3, frequency_penalty=2, penalty_window=3, logit_bias={65: 2}
)
LOGITS = torch.randn(12, 70, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["portable", "cpu"])
def make(request):
    return lambda config=CONFIG: RequestTable(config, "cpu", backend=request.param)


def sample(batch, config=CONFIG):
    sampler = tokendraw.create_sampler("cpu", config, backend="reference")
    draw = sampler.sample if batch.drafts is None else sampler.verify
    return draw(LOGITS[: len(batch.slots), : config.vocab_size], batch)


def text(table, batch, steps=4):
    tokens = []
    for _ in range(steps):
        table.commit(batch, result := sample(batch, table.config).check())
        tokens.append(result.tokens.tolist())
    return tokens, batch.steps.tolist()


def busy(table):
    """With a request that has run, a slot that was used, and a request that is not yet sent."""
    batch = table.batch([table.add(EDITED, [1, 66, 3]), table.add(EDITED, [67])])
    table.commit(batch, SampleResult(tokens=torch.tensor([9, 8]), status=torch.zeros(2).int()))
    table.batch([0, -1], out=batch)
    table.add(replace(EDITED, seed=4), [5])
    table.remove(1)
    return table, batch


def goes_on(table, batch):
    first = text(table, batch, 1)
    table.batch([table.add(replace(EDITED, seed=5), [7]), table.fork(2, sample_index=1)], out=batch)
    return first, text(table, batch), text(table, table.batch(range(4)))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_a_copy_of_a_table_and_its_batch_goes_on_alone_as_the_original(make, copier, inference):
    with torch.inference_mode(not inference):
        original = busy(make())
    with torch.inference_mode(inference):
        copied = copier(original)
    assert goes_on(*copied) == goes_on(*original) == goes_on(*busy(make()))


@pytest.mark.parametrize("copier", [copy.copy, lambda t: pickle.loads(ForkingPickler.dumps(t))])
def test_no_copy_of_a_table_shares_its_tensors(make, copier):
    table, batch = busy(make())
    copied = copier(table)
    assert goes_on(copied, copied.batch([0, -1])) == goes_on(table, batch)


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_a_batch_that_is_copied_alone_draws_the_same_and_commits_nowhere(make, copier):
    table, _ = busy(make())
    batch = table.batch([0, 2], drafts=torch.tensor([[1, 2], [3, 4]]))
    copied = copier(batch)
    result = sample(copied)
    assert torch.equal(result.rows.tokens, sample(batch).rows.tokens)
    with pytest.raises(ValueError, match="not made by this table"):
        table.commit(copied, result)


def test_a_key_is_copied_but_never_stored(make):
    table, batch = busy(make(replace(CONFIG, watermark=Watermark(key=5))))
    for thing, name in itertools.product((table, batch, batch.state), ("pickle", "torch.save")):
        with pytest.raises(TypeError, match="would store the key"):
            COPIERS[name](thing)
    assert copy.copy(batch.state).integers is batch.state.integers
    assert goes_on(*copy.deepcopy((table, batch))) == goes_on(table, batch)


def test_a_table_that_the_first_release_saved_goes_on():
    table, batch = pickle.loads(Path(__file__).with_name("table-0.1.0.pickle").read_bytes())
    fresh = RequestTable(table.config, "cpu")
    first = {"temperature": 1.5, "top_k": 6, "presence_penalty": 1, "logprob_token_ids": [3]}
    second = {"top_p": 0.9, "min_p": 0.01, "sample_index": 2, "logit_bias": {4: 1}}
    fresh.add(SamplingParams(**first, seed=2**40 + 1), [1, 2], [5])
    fresh.add(SamplingParams(**second, seed=7), [3])
    found, due = (sample(each, table.config) for each in (batch, fresh.batch([0])))
    assert torch.equal(found.logprobs.named, due.logprobs.named) and found.tokens == due.tokens
    texts = [text(t, t.batch([0, 1, t.add(SamplingParams(seed=1))]), 9) for t in (table, fresh)]
    assert texts[0] == texts[1]


def contents(table, batch):
    """All that can be seen of the running requests, and of a batch."""
    seen = [batch.slots.tolist(), batch.steps.tolist()]
    rows = table.batch([slot for slot in range(CONFIG.max_requests) if slot in table])
    seen += [len(table), rows.slots.tolist(), rows.steps.tolist()]
    for slot, step in zip(rows.slots, rows.steps, strict=True):
        state = rows.state
        tensors = rows.seed, rows.temperature, state.integers, state.counts, state.bias
        seen += [state.history[slot, :step].tolist(), *(part[slot].tolist() for part in tensors)]
    return seen


_RESULT = SampleResult(tokens=torch.tensor([69, 0]), status=torch.zeros(2, dtype=torch.int32))
_CALLS = {
    "add": lambda table, _: table.add(replace(EDITED, seed=9), [2, 70, 68], [4]),
    "fork": lambda table, _: table.fork(0, sample_index=1),
    "remove": lambda table, _: table.remove(0),
    "batch": lambda table, _: table.batch([2, 0], drafts=torch.tensor([[1], [2]])),
    "refill": lambda table, batch: table.batch([2, 0], out=batch),
    "commit": lambda table, batch: table.commit(batch, _RESULT),
}


@pytest.mark.parametrize("call", _CALLS.values(), ids=_CALLS)
def test_a_method_that_is_interrupted_at_any_line_changes_nothing(make, call):
    def finished(table, batch):
        call(table, batch)
        table.commit(batch, _RESULT)
        table.add(SamplingParams(seed=0, presence_penalty=1))
        return contents(table, batch)

    before, after = contents(*busy(make())), finished(*busy(make()))
    for line in itertools.count():
        given = busy(make())
        if not interrupted(lambda: call(*given), line):  # noqa: B023
            break
        if line % 2:  # looking sends what is staged, which could hide a fault
            assert contents(*given) == before, f"line {line}"
        assert finished(*given) == after, f"line {line}"
    assert line > 5


@pytest.mark.parametrize("drafts", [None, torch.tensor([[1, 2]])], ids=["plain", "drafts"])
def test_two_batches_of_a_slot_that_take_turns_draw_the_text_of_one(make, drafts):
    table, alone = make(), make()
    slot, _ = (each.add(EDITED, [1, 2]) for each in (table, alone))
    batches = table.batch([slot], drafts=drafts), table.batch([slot], drafts=drafts)
    found = [text(table, batches[turn % 2], 1)[0][0] for turn in range(4)]
    assert found == text(alone, alone.batch([slot], drafts=drafts))[0]


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        *(("cpu", name) for name in ("portable", "cpu", "cuda-emulated")),
        pytest.param("cuda", "cuda", marks=pytest.mark.cuda),
    ],
)
def test_a_step_that_two_batches_drew_is_committed_once(device, backend):
    try:
        table = RequestTable(CONFIG, device, backend=backend)
    except tokendraw.BackendError as error:
        pytest.skip(str(error))
    shared, own = table.add(EDITED, [1]), table.add(EDITED)
    first, second = table.batch([shared, -1]), table.batch([shared, own])
    status = torch.zeros(2, dtype=torch.int32, device=device)
    for batch, token in ((first, 5), (second, 6), (second, 7)):
        table.commit(batch, SampleResult(tokens=status.long() + token, status=status))
    assert second.steps.tolist() == [3, 2]
    assert second.state.history[:2, :3].tolist() == [[1, 5, 7], [6, 7, 0]]


@pytest.mark.parametrize("admit", [_CALLS["add"], _CALLS["fork"]], ids=["add", "fork"])
def test_a_row_whose_slot_has_a_new_request_is_invalid_until_the_batch_is_refilled(make, admit):
    table = make()
    batch = table.batch([table.add(EDITED), table.add(EDITED)])
    due = sample(batch).tokens[0]
    table.remove(1)
    assert admit(table, batch) == 1
    assert (result := sample(batch)).status.tolist() == [Status.OK, Status.INVALID]
    assert result.tokens[0] == due
    sample(table.batch([0, 1], out=batch)).check()


@pytest.mark.parametrize("change", [{"vocab_size": 60}, {"order": "llama.cpp"}])
def test_a_sampler_that_would_read_a_table_otherwise_is_refused(make, change):
    plain = SamplerConfig(vocab_size=70)
    table = make(plain)
    batch = table.batch([table.add(SamplingParams(top_k=65))])
    sample(batch, replace(plain, max_rows=1, dtypes=[torch.float32])).check()
    with pytest.raises(ValueError, match="different configs"):
        sample(batch, replace(plain, **change))


def test_a_full_table_has_an_error_of_its_own_that_no_bad_request_gets(make):
    table = make(replace(CONFIG, max_requests=1))
    table.add(EDITED)
    for call in (_CALLS["add"], _CALLS["fork"]):
        with pytest.raises(tokendraw.TableFullError):
            call(table, None)
    with pytest.raises(ValueError) as refusal:
        table.add(EDITED, [0] * 33)
    assert refusal.type is ValueError


def test_a_seeded_call_with_features_leaves_the_numbers_that_others_draw_meanwhile():
    drawn = []

    def trace(frame, *_):  # stands for another thread
        if frame.f_code.co_name == "add":
            drawn.append(int(torch.randint(2**62, ())))

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for _ in range(3):
            tokendraw.sample(LOGITS[:1], seed=1, step=0, logit_bias={1: 1}, backend="reference")
    finally:
        sys.settrace(before)
    assert len(set(drawn)) == len(drawn) >= 3


def test_another_backends_commit_gets_the_released_tuple(make, monkeypatch):
    given = []

    def commit(entries):
        given.append((type(entries).__name__, len(entries)))
        commit_with_torch(entries)

    theirs = {"commit": commit, "_admit": None}
    record = replace(tokendraw.select_backend("cpu"), **theirs)
    monkeypatch.setattr("tokendraw.requests.table.operations_backend", lambda *_: record)
    table = make()
    assert text(table, table.batch([table.add(EDITED)]), 2)[1] == [2]
    assert given == [("Commit", 12)] * 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda batch, _: batch.steps.set_(),
        lambda batch, _: batch.slots.untyped_storage().resize_(16),
        lambda batch, _: batch.steps.untyped_storage().resize_(16),
        lambda batch, _: batch.state.history.resize_(1),
        lambda _, result: result.tokens.untyped_storage().resize_(0),
        lambda _, result: setattr(result.tokens, "data", torch.zeros(2, dtype=torch.int8)),
    ],
)
def test_a_commit_refuses_tensors_that_have_changed_since_the_last(make, spoil):
    (table, batch), result = busy(make()), copy.deepcopy(_RESULT)
    table.commit(batch, result)
    spoil(batch, result)
    with pytest.raises(ValueError):
        table.commit(batch, result)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda batch: batch.seed.set_(),
        lambda batch: setattr(batch.top_p, "data", batch.top_p.half()),
        lambda batch: batch.state.bias.untyped_storage().resize_(0),
    ],
)
def test_no_request_is_written_to_tensors_that_have_changed(make, spoil):
    table, batch = busy(make())
    spoil(batch)
    with pytest.raises(ValueError):
        table.batch([table.add(EDITED)])


def test_a_compiled_function_gets_the_same_from_a_table(make):
    def step(table, batch, tokens):
        child = table.fork(table.add(EDITED, [1]), sample_index=1)
        table.remove(0)
        table.batch([2, child], out=batch)
        table.commit(batch, SampleResult(tokens=tokens + 1, status=_RESULT.status))

    eager, compiled = busy(make()), busy(make())
    step(*eager, torch.tensor([4, 5]))
    torch.compiler.reset()
    torch.compile(step, backend="eager")(*compiled, torch.tensor([4, 5]))
    assert compiled[1].steps.tolist() == [2, 2] and contents(*compiled) == contents(*eager)
