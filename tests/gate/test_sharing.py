"""A sampler shares a process: with other threads, with interrupts, and with its user's settings."""

import linecache
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch

import tokendraw
from tokendraw import Batch, SamplerConfig, SampleResult


def call(device, vocab_size, tokens):
    slots = torch.arange(len(tokens), device=device)
    logits = torch.zeros(len(tokens), vocab_size, device=device)
    logits[slots, tokens] = 100
    return logits, Batch(slots=slots, steps=slots, seed=slots)


def test_threads_in_one_sampler_take_turns(target):
    backend, device = target
    vocab_size, rounds = (50_000, 200) if backend in ("cpu", "cuda") else (40, 3)
    config = SamplerConfig(vocab_size=vocab_size, max_requests=3)
    sampler = tokendraw.create_sampler(device, config, backend=backend)

    def work(tokens):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            given = call(device, vocab_size, tokens)
            results = [sampler.sample(*given) for _ in range(rounds)]
            return {tuple(result.check().tokens.tolist()) for result in results}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, ([1, 2, 3], [4, 5]))) == [{(1, 2, 3)}, {(4, 5)}]


def test_an_interrupt_at_any_line_of_a_call_leaves_the_next_call_right():
    config = SamplerConfig(vocab_size=40, max_requests=3)
    sampler = tokendraw.create_sampler("cpu", config, backend="cpu")
    package = os.path.dirname(tokendraw.__file__)
    kept, kept_out = call("cpu", 40, [1, 2, 3]), SampleResult.empty(3, "cpu")
    logits, batch = call("cpu", 40, [4, 5])
    sampler.sample(logits.half(), batch, out=SampleResult.empty(2, "cpu"))  # compiles
    left, interrupted = 0, 0

    def trace(frame, event, _):
        nonlocal left
        # Python takes no signal between the end of a `with` block and its `__exit__`.
        if event == "line" and "with " not in source_line(frame) and (left := left - 1) < 0:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(package) else None

    while True:
        assert sampler.sample(*kept, out=kept_out).tokens.tolist() == [1, 2, 3]
        kept_out.tokens.zero_()
        (logits, batch), out = call("cpu", 40, [4, 5]), SampleResult.empty(2, "cpu")
        left, before = interrupted, sys.gettrace()
        sys.settrace(trace)
        try:
            sampler.sample(logits.half(), batch, out=out)
            break
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(before)
        if interrupted % 2:
            assert sampler.sample(logits, batch, out=out).tokens.tolist() == [4, 5]
    assert interrupted > 50


def source_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def settings():
    return {
        "generator": torch.get_rng_state().tolist(),
        "numpy": (np.random.get_state()[1].tolist(), np.geterr()),
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
    }


def test_a_seeded_call_changes_no_setting_of_the_process_even_for_a_moment(target):
    backend, device = target
    sampler = tokendraw.create_sampler(device, SamplerConfig(vocab_size=40), backend=backend)
    given = call(device, 40, [1])
    sampler.sample(*given)  # libraries add warning filters as they are imported
    before, filters, seen = settings(), warnings.filters, set()
    package = os.path.dirname(tokendraw.__file__)

    def watch(frame, *_):
        if frame.f_code.co_filename.startswith(package):
            seen.add(warnings.filters is filters)

    sys.setprofile(watch)
    try:
        sampler.sample(*given)
    finally:
        sys.setprofile(None)
    assert seen == {True} and settings() == before
