"""The optional features with the table on the device too. The conformance suite has their rules."""

from dataclasses import replace

import pytest
import torch

import tokendraw
from tokendraw import BackendError, RequestTable, SamplerConfig, SamplingParams, Watermark
from tokendraw.backends.gaudi.emulation import Emulation
from tokendraw.backends.gaudi.prf import philox_uniforms
from tokendraw.interface import commit, prf
from tokendraw.interface.features import EXTENSIONS
from tokendraw.interface.state import COUNT_MASK
from tokendraw.testing.judge import Judge
from tokendraw.testing.traffic import Traffic

VOCAB = 100
EDITS = ["penalties", "bias", "constraints", "grammar", "forcing", "dry"]
REPORTS = ["entropy", "masks"]
SIZES = {"vocab_size": VOCAB, "max_history": 256, "max_drafts": 1, "dtypes": [torch.float32]}
MARKED = SamplerConfig(
    **SIZES,
    max_requests=1,
    features=[*EDITS, *REPORTS, *EXTENSIONS, "filters", "speculation"],
    order="llama.cpp",
    watermark=Watermark(key=2**64 - 3, alpha=0.5),
)
REJECTING = SamplerConfig(**SIZES, max_requests=1, features=["rejection", "penalties"])


def create(card, config):
    with card.scope:
        sampler = tokendraw.create_sampler(card.device, config, backend=card.backend)
        return sampler, RequestTable(config, card.device, backend=card.backend)


def without_searches(batch):
    return replace(batch, top_k=None, top_p=None)


@pytest.mark.gaudi
def test_fifty_steps_with_a_penalty_build_no_graph_and_see_every_token(lazy_card):
    card, config = lazy_card, SamplerConfig(**SIZES, max_requests=1, features=["penalties"])
    sampler, table = create(card, config)
    sampler.warmup()
    with card.scope:
        slot = table.add(SamplingParams(temperature=0, presence_penalty=100), [0, 1])
    logits, graphs, tokens = -torch.arange(float(VOCAB))[None].to(card.device), card.graphs(), []
    for _ in range(50):
        with card.scope:
            batch = table.batch([slot])
            result = sampler.sample(logits, without_searches(batch))
            table.commit(batch, result)
        tokens += result.tokens.tolist()
    assert tokens == list(range(50))
    assert card.graphs() == graphs


@pytest.mark.gaudi
@pytest.mark.parametrize("config", [MARKED, REJECTING], ids=["marked", "rejecting"])
def test_after_warmup_no_feature_key_or_history_builds_a_graph(lazy_card, config):
    card, traffic = lazy_card, Traffic(config, seed=5)
    sampler, table = create(card, config)
    sampler.warmup()
    for turn in range(4):
        request = traffic.request()
        history = request.pop("prompt"), request.pop("output")
        if config.watermark:
            table.rotate_watermark_key(3**turn)
        with card.scope:
            slot = table.add(SamplingParams(**request), *history)
        rows, proposal = 1 + turn % 2, None
        options = traffic.by_row(rows) if turn < 2 else {}
        if "grammar_mask" in options:
            options["grammar_mask"] = options["grammar_mask"][:, : -(-VOCAB // 32)].contiguous()
        if rows > 1:
            options["drafts"] = traffic.drafts(1)[0]
            proposal = traffic.logits(1)[None].to(card.device) if config is REJECTING else None
        options = {name: tensor.to(card.device) for name, tensor in options.items()}
        logits, graphs = traffic.logits(rows).to(card.device), card.graphs()
        with card.scope:
            batch = table.batch([slot], **options)
            if rows > 1:
                result = sampler.verify(logits, batch, draft_logits=proposal)
            else:
                result = sampler.sample(logits, batch)
        assert card.graphs() == graphs
        assert not Judge(config, logits, batch, proposal).faults(result)
        graphs = card.graphs()
        with card.scope:
            table.commit(batch, result)
        assert card.graphs() == graphs
        table.remove(slot)


@pytest.mark.gaudi
@pytest.mark.parametrize("flat_entries", [commit._FLAT_ENTRIES, 0], ids=["flat", "by rows"])
def test_a_forked_count_spills_and_a_window_forgets(card, flat_entries, monkeypatch):
    monkeypatch.setattr(commit, "_FLAT_ENTRIES", flat_entries)
    config = SamplerConfig(vocab_size=3, max_requests=3, features=["penalties"], max_history=2**16)
    sampler, table = create(card, config)
    counting = SamplingParams(temperature=0, frequency_penalty=1)
    forgetting = SamplingParams(temperature=0, repetition_penalty=4, penalty_window=2)
    logits = torch.tensor([[COUNT_MASK + 1.5, 0, -1], [3, 2, 1]]).to(card.device)
    with card.scope:
        parent = table.add(counting, [], [0] * COUNT_MASK)
        batch = table.batch([table.fork(parent, sample_index=1), table.add(forgetting, [0])])
    steps = []
    for _ in range(3):
        with card.scope:
            result = sampler.sample(logits, without_searches(batch))
            table.commit(batch, result)
        steps.append(result.tokens.tolist())
    assert steps == [[0, 1], [0, 2], [1, 0]]


@pytest.mark.gaudi
def test_the_watermarks_uniforms_have_the_formats_bits(card):
    dice = torch.Generator().manual_seed(0)
    keys = torch.randint(-(2**31), 2**31, (8, 2), generator=dice).int()
    contexts = torch.randint(-1, 2**20, (8, 5), generator=dice).int()
    arguments = keys.to(card.device), contexts.to(card.device)
    with card.scope:
        found = philox_uniforms(*arguments, 1001)
    assert torch.equal(found.cpu(), prf.philox_uniforms(keys, contexts, torch.arange(1001)[None]))


def test_uniforms_need_no_bitcast_at_any_of_their_values():
    for top_bits in torch.arange(2**24, dtype=torch.int32).split(2**20):
        due = ((top_bits.double() + 1) / (2**24 + 1)).float()
        assert torch.equal(prf.uniforms_of(top_bits), due)


@pytest.mark.gaudi
def test_a_float64_watermark_is_refused_at_creation(card):
    with pytest.raises(BackendError, match="float64=False"):
        create(card, replace(MARKED, watermark=Watermark(key=1, float64=True)))


@pytest.mark.emulated
def test_compiled_features_are_traced_once_whatever_the_key_settings_or_history():
    emulation, traces = Emulation("compile"), []
    for turn in range(2):
        config = replace(MARKED, watermark=Watermark(key=turn, alpha=0.5))
        traffic = Traffic(config, seed=turn)
        request, logits, drafts = traffic.request(), traffic.logits(2), traffic.drafts(1)[0]
        history = request.pop("prompt"), request.pop("output")
        with torch.inference_mode(turn == 1), emulation:
            sampler = tokendraw.create_sampler("cpu", config, backend="gaudi-emulated")
            table = RequestTable(config, "cpu", backend="gaudi-emulated")
            slot = table.add(SamplingParams(**request), *history)
            batch = without_searches(table.batch([slot], drafts=drafts))
            result = sampler.verify(logits, batch)
        assert not Judge(config, logits, batch).faults(result)
        traces.append(emulation.traces)
    assert traces[0] == traces[1] > 20
