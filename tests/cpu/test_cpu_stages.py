"""The optional stages, where they depend on blocks of groups, scratch memory and threads."""

import math
import random
import tracemalloc
from dataclasses import replace

import pytest
import torch
from torch.profiler import profile

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams, Watermark
from tokendraw.backends.cpu import sampler as sampler_module
from tokendraw.backends.cpu import variants
from tokendraw.testing.compilers import compilations

VOCAB = 64 * 64 + 64 + 7  # a second block of groups, and a partial group
FAVOURITES = [0, 63, 64, 4096, VOCAB - 1]
REQUESTS, WIDTH = 24, 2
FEATURES = ["penalties", "bias", "constraints", "grammar", "forcing", "dry", "filters"]
FEATURES += ["entropy", "masks", "speculation"]
CONFIGS = {
    "watermark": {"watermark": Watermark(key=5, context_width=3, alpha=0.5, max_history=70)},
    "rejection": {"features": [*FEATURES, "rejection"], "logprobs_mode": "processed"},
    "llama.cpp": {"order": "llama.cpp", "logprobs_mode": "temperature"},
}
OPTIONS = [
    {"temperature": 0.6},
    {"top_k": 9},
    {"top_p": 0.8},
    {"min_p": 0.01},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.02, "penalty_window": 2},
    {"frequency_penalty": 0.03, "presence_penalty": 0.5},
    {"logit_bias": {64: -2.0, 4100: 9.0}},
    {"banned_token_ids": range(128, 256), "banned_sequences": [[0, 63], [64, 64, 0]]},
    {"no_repeat_ngram_size": 4},
    {"thinking_budget": 9, "thinking_start_ids": [63, 0], "thinking_end_ids": [64, 0, 0]},
    {"dry_multiplier": 0.7},
    {"top_n_sigma": 3.1},
    {"typical_p": 0.7},
    {"eta_cutoff": 0.002},
    {"xtc_probability": 0.8, "xtc_threshold": 0.013},
    {"logprobs": 7, "logprob_token_ids": [4096, 5]},
]

pytestmark = pytest.mark.usefixtures("one_thread")


class Scene:
    """A verification of requests with mixed settings, and histories that span several loads."""

    def __init__(self, name):
        rng, generator = random.Random(name), torch.Generator().manual_seed(0)
        options = {"features": FEATURES, "max_history": 300, "dtypes": [torch.bfloat16]}
        self.config = SamplerConfig(
            vocab_size=VOCAB, max_requests=REQUESTS, **options | CONFIGS[name]
        )
        self.table, rows = RequestTable(self.config, "cpu"), REQUESTS * (WIDTH + 1)
        for seed in range(REQUESTS):
            settings = {k: v for option in rng.sample(OPTIONS, 4) for k, v in option.items()}
            history = (rng.choices(FAVOURITES, k=rng.choice([1, 63, 64, 130])) for _ in range(2))
            self.table.add(SamplingParams(seed=seed, **settings), *history)
        logits = torch.randn(2, rows, VOCAB, generator=generator) * 1.5
        logits[:, :, FAVOURITES] += 6
        self.logits, self.extra = logits[0].bfloat16(), {}
        self.logits[::11, 200] = math.nan  # banned for some requests
        if name == "rejection":
            by_request = logits[1].view(REQUESTS, WIDTH + 1, VOCAB)[:, :WIDTH]
            self.extra["draft_logits"] = by_request.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        grammar = torch.full((rows, VOCAB // 32 + 3), -1, dtype=torch.int32)
        grammar[::5, 1:40].random_(generator=generator)
        self.batch = self.table.batch(
            range(REQUESTS),
            drafts=torch.tensor([rng.choices(FAVOURITES, k=WIDTH) for _ in range(REQUESTS)]),
            grammar_mask=grammar,
            forced_tokens=torch.where(torch.arange(rows) % 17 == 3, VOCAB - 1, -1),
        )

    def sampler(self, backend="cpu"):
        return tokendraw.create_sampler("cpu", self.config, backend=backend)

    def verify(self, sampler, **options):
        return sampler.verify(self.logits, self.batch, **self.extra, **options)


def tensors(result):
    rows = result.rows
    masks = {"counts": rows.masks.counts, "ids": rows.masks.token_ids, "packed": rows.masks.packed}
    drawn = {"accepted": result.tokens, "tokens": rows.tokens, "status": rows.status}
    return drawn | masks | vars(rows.logprobs)


def assert_same(ours, due, tolerance=0.0):
    for name, tensor in tensors(ours).items():
        slack = tolerance if tensor.is_floating_point() else 0
        torch.testing.assert_close(tensor, tensors(due)[name], rtol=0, atol=slack, equal_nan=True)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_stages_together_match_the_reference_on_any_number_of_threads(name, monkeypatch):
    scene = Scene(name)
    alone = scene.verify(scene.sampler())
    assert_same(alone, scene.verify(scene.sampler("reference")), tolerance=1e-5)
    monkeypatch.setattr(sampler_module, "LOGITS_PER_THREAD", 1)
    torch.set_num_threads(3)
    sampler = scene.sampler()
    sampler._workspace._memory.fill_(0x55)
    for _ in range(3):
        assert_same(scene.verify(sampler), alone)


def test_a_sample_after_a_verification_does_not_see_its_draft_logits():
    scene = Scene("rejection")
    sampler = scene.sampler()
    before = sampler.sample(scene.logits, scene.batch).tokens
    assert not torch.equal(scene.verify(sampler).rows.tokens, before)
    assert torch.equal(sampler.sample(scene.logits, scene.batch).tokens, before)


@pytest.mark.parametrize("name", ["watermark", "rejection"])
def test_a_warm_step_with_every_feature_neither_compiles_nor_allocates(name):
    scene = Scene(name)
    out = scene.verify(scene.sampler())
    for loader in (variants.kernel, variants.stage, variants.reader):
        loader.cache_clear()
    sampler = scene.sampler()
    sampler.warmup()

    def step():
        scene.table.commit(scene.batch, scene.verify(sampler, out=out))

    with profile(profile_memory=True) as recording, compilations() as compiled:
        step()
    assert compiled == []
    assert [event.name for event in recording.events() if event.cpu_memory_usage] == []
    tracemalloc.start()
    try:
        step()
        assert tracemalloc.get_traced_memory()[1] < VOCAB  # Python's own small objects
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("spread", [0, 0.05, 3])
def test_the_exact_support_and_the_shortcuts_give_the_same_tokens(spread):
    rng, rows = random.Random(0), 600
    logits = torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0)) * spread
    config = SamplerConfig(vocab_size=VOCAB, max_requests=rows, features=["filters", "masks"])
    requests = [
        SamplingParams(
            seed=seed,
            top_k=rng.choice([0, 0, 40, 2000]),
            top_p=rng.random(),
            min_p=rng.choice([0, 0.05]),
        )
        for seed in range(rows)
    ]
    results = []
    for reach in (0, 1e30):  # the second keeps every token, and rules out the shortcuts
        table = RequestTable(config, "cpu")
        slots = [table.add(replace(params, top_n_sigma=reach)) for params in requests]
        sampler = tokendraw.create_sampler("cpu", config, backend="cpu")
        results.append(sampler.sample(logits.bfloat16(), table.batch(slots)))
    assert torch.equal(results[0].tokens, results[1].tokens)
    assert results[0].masks.to_dense().gather(1, results[0].tokens[:, None]).all()
