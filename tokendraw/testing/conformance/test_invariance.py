"""Within one backend, nothing but a request's own inputs may decide its token: no near-ties."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from .. import oracle, recipes
from ..recipes import MEDIUM, SMALL, row

pytestmark = pytest.mark.tokendraw_capability("batch invariance")


def _pick(settings, rows):
    return {name: [values[row] for row in rows] for name, values in settings.items()}


def _knife_edges(rows, vocab_size):
    """Rows whose winner hangs on the last bit of a score, or of a sum of masses."""
    logits, top_p = recipes.flat(rows, vocab_size), [1.0] * rows
    for seed in range(rows):
        scores = oracle.scores(oracle.levels(logits[seed].numpy()), seed)
        second, winner = np.argsort(scores)[-2:]
        if seed % 2:
            logits[seed, second] += scores[winner] - scores[second]
            continue
        order = logits[seed].argsort(descending=True, stable=True).numpy()
        ahead = order[: order.tolist().index(winner)]
        top_p[seed] = oracle.probabilities(logits[seed].numpy())[ahead].sum() / (1 - 2**-20)
    return logits, {"seed": range(rows), "top_p": top_p}


def test_a_token_is_the_same_alone_batched_shuffled_and_padded(subject):
    rows, vocab_size = subject.size((1024, MEDIUM), emulated=(7, 100), accelerator=(1024, 50_257))
    distinct = recipes.model_like(min(rows, 64), vocab_size).to(subject.device, subject.model_dtype)
    logits, settings = distinct[torch.arange(rows) % len(distinct)], recipes.mixed_settings(rows)
    due = subject.tokens(logits, **settings)

    for alone in range(rows - 1, -1, -subject.size(47, emulated=3)):
        subject.expect(logits[alone : alone + 1], due[alone], **_pick(settings, [alone]))

    order = random.Random(0).sample(range(rows), subject.size(200, emulated=rows))
    subject.expect(logits[order], [due[row] for row in order], **_pick(settings, order))

    slots = [-1 if place % 3 == 0 else slot for place, slot in enumerate(order)]
    padded = [0 if slot == -1 else due[slot] for slot in slots]
    steps = [settings["step"][row] for row in order]
    subject.expect(logits[order], padded, **{**settings, "slots": slots, "step": steps})


def test_rounding_does_not_depend_on_the_batch(subject):
    rows = subject.size(48, emulated=4)
    logits, settings = _knife_edges(rows, subject.size(MEDIUM, emulated=100, accelerator=50_257))
    due = subject.tokens(logits, **settings)
    for alone in range(rows):
        subject.expect(logits[alone : alone + 1], due[alone], **_pick(settings, [alone]))


def test_rounding_does_not_depend_on_the_thread_count(subject):
    logits, settings = _knife_edges(*subject.size((8, 50_257), emulated=(2, 100)))
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        due = subject.tokens(logits, **settings)
        torch.set_num_threads(3)
        subject.expect(logits, due, **settings)
    finally:
        torch.set_num_threads(threads)


def test_a_neighbours_filter_does_not_reach_an_unfiltered_row(subject):
    logits = torch.linspace(1, 0, SMALL)
    seed = oracle.seed_that_draws(oracle.levels(logits.numpy()), SMALL - 1)
    subject.expect(logits, SMALL - 1, seed=seed)
    assert subject.tokens(logits, seed=seed, top_k=[0, 2])[0] == SMALL - 1
    assert subject.tokens(logits, seed=seed, top_p=[0.5, 1.0], min_p=[0.5, 0.0])[1] == SMALL - 1


def test_a_missing_setting_equals_its_default(subject):
    logits = 3 * recipes.flat(subject.size(64, emulated=3), SMALL)
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "sample_index": 0}
    subject.expect(logits, subject.tokens(logits, **defaults))


def test_settings_are_by_slot_and_steps_by_row(subject):
    logits = torch.zeros(SMALL)
    due = subject.tokens(logits, seed=[8, 7, 8], step=[5, 6, 7], top_k=[30, 0, 30])
    subject.expect(logits, due, slots=[2, 0, 2], step=[5, 6, 7], seed=[7, 1, 8], top_k=[0, 1, 30])


def test_an_earlier_call_leaves_no_trace(subject):
    logits = recipes.flat(subject.size(11, emulated=2), SMALL)
    settings = recipes.mixed_settings(len(logits))
    due = subject.tokens(logits, **settings)
    subject.sample(torch.stack([row([np.nan]), row([np.inf, 3e38])]), top_k=2, top_p=0.5)
    subject.expect(logits, due, **settings)


def test_two_samplers_on_two_threads_share_no_state(subject):
    if subject.target.emulated:
        pytest.skip("an emulator need not be thread-safe")
    work = [recipes.model_like(11, MEDIUM, salt).to(subject.device) for salt in range(2)]
    settings = recipes.mixed_settings(11)
    due = [subject.tokens(logits, **settings) for logits in work]

    def run(logits):
        sampler, batch = subject.create(MEDIUM, max_requests=11), subject.batch(11, **settings)
        return [sampler.sample(logits, batch).tokens.tolist() for _ in range(10)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, work)) == [[tokens] * 10 for tokens in due]
