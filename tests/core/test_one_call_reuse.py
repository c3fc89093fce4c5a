"""`tokendraw.sample` keeps its set-up from call to call, and no call can tell."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tokendraw
from tokendraw.oneshot import kits

LOGITS = torch.randn(2, 300, generator=torch.Generator().manual_seed(0))
CHOICES = {
    "temperature": [None, 0, 0.7, [2, 0.5], torch.tensor([0.3, 3])],
    "top_k": [None, 3, [2**40, 2]],
    "top_p": [None, 0.4],
    "seed": [None, 5, 2**64 - 1, [1, None], range(2), torch.tensor([8, 9])],
    "prompt_ids": [[], [4, 300, -1], [list(range(150)), [7]]],
    "repetition_penalty": [None, 9, [1, 50]],
    "logit_bias": [None, {3: 2.0}, {5: 4.0}],
    "logprobs": [None, 2, [None, 2], [2, 0]],
    "forced_tokens": [None, None, None, [-1, 6]],
}


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setattr(kits, "_kits", {})
    return kits._kits


def drawn(logits, **settings):
    result = tokendraw.sample(logits, **settings)
    return result.tokens.tolist(), result.logprobs and result.logprobs.top_ids.tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("names", [list(CHOICES)[:4], list(CHOICES)], ids=["plain", "features"])
def test_a_call_leaves_nothing_to_the_next(kept, device, names):
    choose, logits = random.Random(0).choice, LOGITS.to(device)
    if device == "cuda":  # each set of features is a kernel to compile
        names = [name for name in names if name not in ("logit_bias", "forced_tokens")]
    for turn in range(120):
        settings = {name: choose(CHOICES[name]) for name in names}
        settings |= {} if "prompt_ids" in names else {"step": choose([turn, [1, turn]])}
        both = []
        for backend in (device, "reference"):  # nothing is kept for the reference
            torch.manual_seed(turn)
            with torch.inference_mode(turn % 3 == 0):
                both.append(drawn(logits, **settings, backend=backend))
        assert both[0] == both[1], settings
    assert 0 < len(kept) < 120


def test_a_later_call_changes_no_earlier_result(kept):
    first = tokendraw.sample(LOGITS, temperature=0)
    (kit,) = kept.values()
    tokendraw.sample(-LOGITS, temperature=0)
    assert list(kept.values()) == [kit]
    assert first.tokens.tolist() == LOGITS.argmax(1).tolist()


def test_a_refused_call_harms_no_other():
    good = {"seed": 1, "prompt_ids": [1, 2], "logit_bias": {3: 1.0}}
    due = drawn(LOGITS, **good)
    for bad in ({"top_k": 1, "top_p": 7}, {"logit_bias": [{4: 50.0}, {300: 1.0}]}, {"step": 9}):
        with pytest.raises(ValueError, match=r"top_p|logit_bias|step"):
            tokendraw.sample(LOGITS, **good | bad)
        assert drawn(LOGITS, **good) == due


def test_threads_draw_what_each_draws_alone():
    def run(seed):
        return [drawn(LOGITS, seed=seed, prompt_ids=[seed] * n) for n in range(64, 128)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == list(map(run, range(8)))


def test_what_is_kept_is_bounded(kept):
    for vocab_size in range(1, 100):
        tokendraw.sample(LOGITS, vocab_size=vocab_size)
    assert len(kept) == 32
    for rows in (*range(500, 505), 2000):
        tokendraw.sample(torch.zeros(rows, 8))
    assert [kit.sampler.config.max_rows for kit in kept.values()] == [501, 502, 503, 504]


def test_the_choice_of_backend_follows_the_registry_and_the_variable(monkeypatch):
    reference, made = tokendraw.select_backend("cpu", backend="reference"), []
    spy = replace(
        reference,
        name="spy",
        priority=99,
        create=lambda *given: made.append(given) or reference.create(*given),
    )
    plugin = SimpleNamespace(tokendraw_backends=tokendraw.hookimpl(lambda: [spy]))
    tokendraw.sample(LOGITS)
    tokendraw.register(plugin)
    try:
        tokendraw.sample(LOGITS)
        tokendraw.sample(LOGITS)
    finally:
        tokendraw.unregister(plugin)
    tokendraw.sample(LOGITS)
    assert len(made) == 2
    monkeypatch.setenv("TOKENDRAW_BACKEND", "spy")
    with pytest.raises(tokendraw.BackendError, match="spy"):
        tokendraw.sample(LOGITS)


def test_a_first_call_does_not_import_torchs_compiler(fresh_python):
    code = (
        "import sys, torch, tokendraw\n"
        "tokendraw.sample(torch.zeros(1, 9))\n"
        "tokendraw.sample(torch.zeros(1, 9), logprobs=1)\n"
        "print('torch._dynamo' in sys.modules)"
    )
    assert fresh_python("-c", code).strip() == "False"


@pytest.mark.cuda
def test_streams_and_graphs_share_nothing_with_other_calls(kept):
    logits, streams = LOGITS.cuda(), [torch.cuda.Stream(), torch.cuda.Stream()]
    due = [drawn(logits, seed=1, step=step)[0] for step in range(40)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=streams[0]):
        replayed = tokendraw.sample(logits, seed=1, step=39, check=False)
    assert len(kept) == 1
    results = []
    for step in range(40):
        with torch.cuda.stream(streams[step % 2]):
            torch.cuda._sleep(1_000_000)  # the host runs ahead, and refills what is still queued
            results.append(tokendraw.sample(logits, seed=1, step=step, check=False))
    kept.clear()
    graph.replay()
    torch.cuda.synchronize()
    assert [result.tokens.tolist() for result in (*results, replayed)] == [*due, due[39]]
