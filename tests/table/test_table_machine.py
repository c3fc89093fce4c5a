"""A table and a sampler under any order of uses and abuses, against lists of ids on the host.

What is due comes from the reference, which is given each request anew with its whole history.
"""

import copy
import dataclasses
from dataclasses import dataclass, field

import pytest
import torch
from abuses import COPIERS, interrupted
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams, Status

VOCAB, SLOTS, ENTRIES = 70, 3, 2
CONFIG = SamplerConfig(
    vocab_size=VOCAB,
    max_requests=SLOTS,
    max_history=128,
    max_drafts=1,
    dtypes=[torch.float32],
    features=["penalties", "bias", "constraints", "dry", "speculation"],
)
LIKELY = [0, 1, 2, 65]
LOGITS = torch.full((VOCAB,), -4.0).index_copy(
    0, torch.tensor(LIKELY), torch.tensor([3, 2, 2.5, 1])
)
EDITS = [
    {},
    {"temperature": 0, "frequency_penalty": 0.7, "logit_bias": {65: 1.2}},
    {"temperature": 1.5, "top_k": 3, "repetition_penalty": 3, "penalty_window": 2},
    {"top_p": 0.8, "no_repeat_ngram_size": 3, "min_tokens": 2, "stop_token_ids": [0]},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "logit_bias": {"2": False}},
    {"presence_penalty": 1, "allowed_token_ids": [0, 1, 65], "banned_sequences": [[1, 0]]},
]
SPOILERS = [
    lambda batch: batch.steps.set_(),
    lambda batch: batch.slots.untyped_storage().resize_(0),
    lambda batch: setattr(batch.temperature, "data", batch.temperature.double()),
    lambda batch: batch.state.counts.resize_(1),
]
VIEWS = [
    lambda logits: logits,
    lambda logits: logits.T.contiguous().T,
    lambda logits: torch._neg_view(-logits),
    lambda logits: torch.nn.Parameter(logits),
]

picks = st.integers(0, 11)
lines = st.none() | st.integers(0, 150)  # where to interrupt a first try


@dataclass(eq=False)
class Request:
    params: SamplingParams
    prompt: list
    output: list

    @property
    def step(self):
        return sum(token >= 0 for token in self.prompt) + len(self.output)

    def next_token(self, drafts=()):
        given = {**vars(self.params), "prompt_ids": self.prompt}
        given["output_ids"] = [*self.output, *drafts]
        return int(tokendraw.sample(LOGITS[None], backend="reference", **given).tokens)


@dataclass(eq=False)
class Live:
    """A batch, its slots and their requests, and any draw that it has yet to commit."""

    batch: tokendraw.Batch
    entries: list
    result: object = None
    drawn: list = field(default_factory=list)  # for each entry, its step and its tokens


class Machine(RuleBasedStateMachine):
    def __init__(self, sampler, backend):
        super().__init__()
        self.sampler, self.backend, self.device = sampler, backend, sampler.device
        self.table = RequestTable(CONFIG, self.device, backend=backend)
        self.running, self.latest, self.live = {}, {}, []  # `latest` keeps removed requests too
        self.generator = torch.get_rng_state()

    def attempt(self, call, line):
        """What `call` returns, after a first try that may be interrupted."""
        done = []
        if line is None or interrupted(lambda: done.append(call()), line):
            return call()
        return done[0]

    def admit(self, call, request, line):
        if len(self.running) == SLOTS:
            with pytest.raises(tokendraw.TableFullError):
                call()
            return
        slot = self.attempt(call, line)
        assert slot == min(set(range(SLOTS)) - set(self.running))
        self.running[slot] = self.latest[slot] = request

    def some_slot(self, pick):
        return sorted(self.running)[pick % len(self.running)]

    @initialize(edits=st.sampled_from(EDITS), drafts=st.booleans())
    def start_with_two_batches_of_one_request(self, edits, drafts):
        self.add(edits, 1, [1], [], None)
        for draft in (None, 0 if drafts else None):
            self.batch([0, 1], draft, False, False, None)

    @rule(
        edits=st.sampled_from(EDITS),
        seed=picks,
        prompt=st.lists(st.sampled_from([*LIKELY, -1, VOCAB]), max_size=5),
        output=st.lists(st.sampled_from(LIKELY), max_size=2),
        line=lines,
    )
    def add(self, edits, seed, prompt, output, line):
        request = Request(SamplingParams(seed=seed, **edits), prompt, list(output))
        self.admit(lambda: self.table.add(request.params, prompt, output), request, line)

    @rule(bad=st.sampled_from([{"logprobs": 1}, {"logit_bias": {VOCAB: 1}}]))
    def add_a_request_that_does_not_fit(self, bad):
        with pytest.raises(ValueError, match="feature|holds"):  # noqa: RUF043
            self.table.add(SamplingParams(**bad))

    @precondition(lambda self: self.running)
    @rule(pick=picks, index=picks, line=lines)
    def fork(self, pick, index, line):
        parent = self.running[slot := self.some_slot(pick)]
        params = dataclasses.replace(parent.params, sample_index=index)
        child = Request(params, parent.prompt, list(parent.output))
        self.admit(lambda: self.table.fork(slot, sample_index=index), child, line)

    @precondition(lambda self: self.running)
    @rule(pick=picks, line=lines)
    def remove(self, pick, line):
        del self.running[slot := self.some_slot(pick)]
        self.attempt(lambda: self.table.remove(slot), line)

    @rule(
        chosen=st.lists(picks, min_size=ENTRIES, max_size=ENTRIES),
        draft=st.none() | st.sampled_from(LIKELY),
        refill=st.booleans(),
        inference=st.booleans(),
        line=lines,
    )
    def batch(self, chosen, draft, refill, inference, line):
        choices = [*sorted(self.running), -1]
        slots = [choices[pick % len(choices)] for pick in chosen]
        out = self.live.pop(0).batch if refill else None
        drafts = None if draft is None else torch.full((ENTRIES, 1), draft, device=self.device)
        drafts = out.drafts and out.drafts.tokens if out else drafts
        with torch.inference_mode(inference):
            batch = self.attempt(lambda: self.table.batch(slots, drafts=drafts, out=out), line)
        entries = [(slot, self.running.get(slot)) for slot in slots]
        self.live = [*self.live[-2:], Live(batch, entries)]

    @rule(pick=picks, view=st.sampled_from(VIEWS), inference=st.booleans())
    def sample(self, pick, view, inference):
        live = self.live[pick % len(self.live)]
        batch, logits = live.batch, view(LOGITS.to(self.device).repeat(len(live.batch.slots), 1))
        with torch.inference_mode(inference):
            draw = self.sampler.verify if batch.drafts else self.sampler.sample
            live.result, live.drawn = draw(logits, batch), []
        rows = live.result.tokens.view(ENTRIES, -1).tolist()
        for (slot, request), row, status in zip(
            live.entries, rows, live.result.status.tolist(), strict=True
        ):
            tokens = [token for token in row if token >= 0]
            live.drawn.append((request and request.step, tokens))
            if request is not self.latest.get(slot):
                assert status == Status.INVALID
            elif request is not None and slot in self.running:
                due = [request.next_token()]
                if batch.drafts and due == batch.drafts.tokens[0].tolist():
                    due.append(request.next_token(due))
                assert (status, tokens) == (Status.OK, due)

    @precondition(lambda self: any(live.result for live in self.live))
    @rule(pick=picks, mask=st.none() | st.tuples(st.booleans(), st.booleans()), line=lines)
    def commit(self, pick, mask, line):
        waiting = [live for live in self.live if live.result]
        live = waiting[pick % len(waiting)]
        given = mask and torch.tensor(mask, device=self.device)
        self.attempt(lambda: self.table.commit(live.batch, live.result, given), line)
        for place, (slot, request) in enumerate(live.entries):
            step, tokens = live.drawn[place]
            counts = (mask is None or mask[place]) and live.entries.index((slot, request)) == place
            if counts and request and request is self.running.get(slot) and request.step == step:
                request.output += tokens
        live.result = None

    @rule(pick=picks, view=st.sampled_from(VIEWS), line=lines)
    def sample_and_commit(self, pick, view, line):
        self.sample(pick, view, False)
        live = self.live[pick % len(self.live)]
        self.commit([each for each in self.live if each.result].index(live), None, line)

    @rule(copier=st.sampled_from(list(COPIERS)), inference=st.booleans())
    def go_on_with_copies(self, copier, inference):
        things = self.table, self.sampler, [(live.batch, live.result) for live in self.live]
        with torch.inference_mode(inference):
            self.table, self.sampler, pairs = COPIERS[copier](things)
        for live, pair in zip(self.live, pairs, strict=True):
            live.batch, live.result = pair

    @rule(pick=picks, spoil=st.sampled_from(SPOILERS))
    def spoil_a_copy(self, pick, spoil):
        batch = copy.deepcopy(self.live[pick % len(self.live)].batch)
        logits = LOGITS.to(self.device).repeat(len(batch.slots), 1)
        self.sampler.sample(logits, batch)
        spoil(batch)
        with pytest.raises(ValueError):
            self.sampler.sample(logits, batch)

    @rule(pick=picks)
    def sample_under_another_config(self, pick):
        other = dataclasses.replace(CONFIG, max_history=64)
        batch = self.live[pick % len(self.live)].batch
        sampler = tokendraw.create_sampler(self.device, other, backend="reference")
        with pytest.raises(ValueError, match="different configs"):
            sampler.sample(LOGITS.to(self.device).repeat(len(batch.slots), 1), batch)

    @invariant()
    def the_host_agrees_and_no_random_number_is_spent(self):
        assert [slot for slot in range(SLOTS) if slot in self.table] == sorted(self.running)
        assert torch.equal(torch.get_rng_state(), self.generator)

    def teardown(self):
        """Only here, as a batch sends what is staged."""
        steps = self.table.batch(list(self.running)).steps.tolist()
        assert steps == [request.step for request in self.running.values()]


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "cpu"), ("cpu", "portable"), pytest.param("cuda", "cuda", marks=pytest.mark.cuda)],
)
def test_a_table_and_a_sampler_follow_the_reference(device, backend):
    sampler = tokendraw.create_sampler(device, CONFIG, backend=backend)
    sampler.warmup()
    chosen = settings(
        max_examples=30,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(sampler, backend), settings=chosen)
