import dataclasses
import math

import pytest
import torch

import tokendraw
from tokendraw import Batch, RequestTable, SamplerConfig, SamplingParams
from tokendraw.backends.gaudi import runtime
from tokendraw.backends.gaudi.emulation import Emulation
from tokendraw.backends.gaudi.sampler import GaudiSampler
from tokendraw.backends.portable import staging

CPU, VOCAB, SLOTS = torch.device("cpu"), 100, 8
CONFIG = SamplerConfig(vocab_size=VOCAB, max_requests=SLOTS)


def case(rows, turn, device=CPU):
    """Logits with ties, a batch with every setting, and the reference's tokens."""
    dice = torch.Generator().manual_seed(turn)
    logits = torch.randn(rows, VOCAB, generator=dice).mul(4).round() / 2
    fields = {
        "slots": torch.randint(SLOTS, (rows,), generator=dice),
        "steps": torch.randint(2**31, (rows,), generator=dice),
        "seed": torch.randint(-(2**31), 2**31, (SLOTS, 2), generator=dice).int(),
        "temperature": torch.rand(SLOTS, generator=dice) * 3,
        "top_k": torch.randint(40, (SLOTS,), generator=dice).int(),
        "top_p": torch.rand(SLOTS, generator=dice),
        "min_p": torch.rand(SLOTS, generator=dice) / 20,
    }
    reference = tokendraw.create_sampler(CPU, CONFIG, backend="reference")
    due = reference.sample(logits, Batch(**fields)).tokens.tolist()
    return logits.to(device), Batch(**{k: v.to(device) for k, v in fields.items()}), due


def create(card, config=CONFIG):
    with card.scope:
        return tokendraw.create_sampler(card.device, config, backend=card.backend)


@pytest.mark.gaudi
def test_after_warmup_no_bucket_dtype_or_setting_builds_a_graph(card):
    sampler = create(card)
    assert len(sampler.warmup().variants) == 4 * len(CONFIG.dtypes)
    cases = []
    for turn, dropped in enumerate(["temperature", "top_k", "top_p", "min_p"] * 2):
        logits, batch, _ = case(2 ** (turn % 4), turn, card.device)
        batch = dataclasses.replace(batch, **{dropped: None}) if turn < 4 else batch
        cases.append((logits.to(CONFIG.dtypes[turn % 3]), batch))
    graphs = card.graphs()
    for logits, batch in cases:
        sampler.sample(logits, batch)
    assert card.graphs() == graphs


@pytest.mark.gaudi
def test_rows_past_the_buffers_capacity_are_drawn_in_chunks(card, monkeypatch):
    monkeypatch.setattr(staging, "_CHUNK_LOGITS", 4 * 128)
    logits, batch, due = case(7, 0, card.device)
    assert create(card).sample(logits, batch).tokens.tolist() == due


@pytest.mark.gaudi
@pytest.mark.parametrize("scale", [-3e38, -1.0, 1e-30, 3e38])
def test_the_search_finds_the_cutoff_in_any_range_of_floats(card, scale):
    steps = torch.tensor([1 + 2**-23, 1, 1 - 2**-24, 0.5, 0, -1], dtype=torch.float64) * scale
    logits = torch.cat([steps.float(), torch.tensor([-math.inf])]).expand(120, -1)
    settings = {"temperature": 3e38, "top_k": [2, 3, 4, 5, 6, 7] * 20, "seed": range(120)}
    on_card = logits.to(card.device)
    with card.scope:
        result = tokendraw.sample(on_card, step=0, backend=card.backend, check=False, **settings)
    due = tokendraw.sample(logits, step=0, backend="reference", **settings)
    assert result.tokens.tolist() == due.tokens.tolist()


@pytest.mark.gaudi
def test_unseeded_rows_forks_and_refills_run_natively(card):
    logits = torch.zeros(2, VOCAB, device=card.device)
    with card.scope:
        drawn = [
            tokendraw.sample(logits, seed=seed, step=0, backend=card.backend, check=False)
            for seed in (None, [2**64 - 1, None])
        ]
        table = RequestTable(CONFIG, card.device, backend=card.backend)
        slot = table.add(SamplingParams(), [1, 2, 3])
        batch = table.batch([slot, -1])
        table.batch([slot, table.fork(slot, sample_index=1)], out=batch)
        table.commit(batch, drawn[0])
    assert batch.steps.tolist() == [4, 4]


@pytest.mark.emulated
def test_nothing_is_sorted_and_absent_filters_cost_nothing():
    logits, batch, _ = case(4, 0)
    counts = []
    for each in (batch, dataclasses.replace(batch, top_k=None, top_p=None)):
        with Emulation() as emulation:
            GaudiSampler(CPU, CONFIG).sample(logits, each)
        counts.append(emulation.operations)
    assert not counts[0].keys() & {"sort", "topk", "argmax", "kthvalue"}
    assert (counts[0]["sum"] > 64, counts[1]["sum"]) == (True, 0)


@pytest.mark.emulated
def test_a_size_between_buckets_adds_only_the_copies_in_and_out():
    logits, batch, _ = case(5, 0)
    with Emulation("lazy") as emulation:
        sampler = GaudiSampler(CPU, dataclasses.replace(CONFIG, dtypes=[torch.float32]))
        sampler.warmup()
    warm = set(emulation.graphs)
    with emulation:
        sampler.sample(logits, batch)
    added = emulation.graphs - warm
    assert len(added) == 2
    assert {str(step[0]).split(".")[1] for graph in added for step in graph} == {"copy_", "fill_"}


@pytest.mark.emulated
def test_an_int64_seed_is_refused_where_it_would_be_cut():
    logits, seed = torch.zeros(1, VOCAB), torch.tensor([5])
    with pytest.raises(ValueError, match="cuts to 32 bits"), Emulation("lazy"):
        tokendraw.sample(logits, seed=seed, step=0, backend="gaudi-emulated")


@pytest.mark.emulated
def test_compiled_stages_are_traced_once_whatever_the_settings_or_autograd_mode():
    cases = [case(rows, turn) for turn, rows in enumerate([3, 4, 3, 4])]
    emulation, traces = Emulation("compile"), []
    for turn, (logits, batch, due) in enumerate(cases):
        with torch.inference_mode(turn % 2 == 1), emulation:
            result = GaudiSampler(CPU, CONFIG).sample(logits, batch)
        assert result.tokens.tolist() == due
        traces.append(emulation.traces)
    assert traces == [9] * 4


def test_more_buckets_than_dynamos_limit_are_all_compiled():
    def double(values):
        return values * 2

    traced = []
    compiling = runtime.Runtime(compiler=lambda graph, examples: traced.append(graph) or graph)
    for size in runtime.buckets(1024) * 2:
        compiling.run(double, torch.ones(size))
    assert len(traced) == 11


def test_a_caller_can_compile_the_whole_sampler_as_one_graph():
    sample = torch.compile(GaudiSampler(CPU, CONFIG).sample, backend="eager", fullgraph=True)
    for turn, stance in enumerate(["default", "fail_on_recompile"]):
        logits, batch, due = case(3, turn)
        with torch.compiler.set_stance(stance):
            result = sample(logits, batch)
        assert result.tokens.tolist() == due
