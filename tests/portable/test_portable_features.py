"""What is particular to this backend's features. The conformance suite has their rules."""

import math
from dataclasses import replace

import pytest
import torch

from tokendraw import BackendError, RequestTable, SamplerConfig, SamplingParams, Watermark
from tokendraw.backends.portable import PortableSampler
from tokendraw.backends.portable import sampler as sampler_module
from tokendraw.backends.reference import contract
from tokendraw.testing.judge import Judge, parts
from tokendraw.testing.setups import SETUPS, SIZES
from tokendraw.testing.traffic import Traffic

CPU = torch.device("cpu")


def mixed_call(config, requests=24):
    traffic, table = Traffic(config, seed=9), RequestTable(config, CPU, backend="portable")
    slots, options, rows = [], {}, requests
    for request in (traffic.request() for _ in range(requests)):
        history = request.pop("prompt"), request.pop("output")
        slots.append(table.add(SamplingParams(**request), *history))
    if "speculation" in config.features:
        options["drafts"], options["draft_counts"] = traffic.drafts(requests)
        rows += sum(options["draft_counts"])
    return traffic.logits(rows), table.batch(slots, **options, **traffic.by_row(rows))


def test_chunks_of_one_row_give_the_same_bits(monkeypatch):
    config = SamplerConfig(**SIZES, **SETUPS["everything"])
    logits, batch = mixed_call(config)
    proposal = Traffic(config, seed=1).logits(batch.drafts.tokens.numel()).unflatten(0, (24, -1))
    whole = PortableSampler(CPU, config).verify(logits, batch, draft_logits=proposal)
    monkeypatch.setattr(sampler_module, "_CHUNK_LOGITS_ON_CPU", 1)
    chunked = PortableSampler(CPU, config).verify(logits, batch, draft_logits=proposal)
    torch.testing.assert_close(
        parts(chunked.rows), parts(whole.rows), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("order", ["vllm", "transformers", "llama.cpp"])
def test_a_truncate_that_knows_one_order_and_three_filters_serves_them_all(order):
    class Sorting(PortableSampler):
        def truncate(self, logits, chunk):
            calls.append(chunk)
            values, ids = contract.ranked(logits)
            kept = contract.support(values, chunk.settings)
            return logits.masked_fill(~kept.scatter(1, ids, kept), -math.inf)

    config, calls = SamplerConfig(**SIZES, features=["filters", "masks"], order=order), []
    logits, batch = mixed_call(config, requests=64)
    assert not Judge(config, logits, batch).faults(Sorting(CPU, config).sample(logits, batch))
    assert len(calls) == {"vllm": 1, "transformers": 2, "llama.cpp": 3}[order]


@pytest.mark.parametrize("prf", [None, lambda key, contexts, ids: (ids + contexts[:, :1]) % 7 / 7])
@pytest.mark.parametrize("float64", [False, True])
def test_every_tensor_is_made_on_the_samplers_device(prf, float64):
    watermark = Watermark(key=1, alpha=0.5, prf=prf, float64=float64)
    features = [*SETUPS["marked"]["features"], "entropy", "masks"]
    config = SamplerConfig(**SIZES, features=features, watermark=watermark)
    logits, batch = mixed_call(config)
    with torch.device("meta"):  # a tensor that names no device lands there, and spoils the call
        result = PortableSampler(CPU, config).verify(logits, batch)
    assert not Judge(config, logits, batch).faults(result)


def test_float64_settles_a_race_that_float32_ties():
    def even(key, contexts, tokens):
        return torch.full(tokens.shape, 0.01)

    tokens = []
    for float64 in (False, True):
        watermark = Watermark(key=1, prf=even, float64=float64)
        config = SamplerConfig(vocab_size=2, max_requests=1, watermark=watermark)
        table = RequestTable(config, CPU, backend="portable")
        batch = table.batch([table.add(SamplingParams())])
        tokens += PortableSampler(CPU, config).sample(torch.tensor([[0, 1e-9]]), batch).tokens
    assert tokens == [0, 1]


def test_a_float64_watermark_is_refused_where_the_dtype_is_held_in_32_bits(monkeypatch):
    config = SamplerConfig(vocab_size=2, watermark=Watermark(key=1, float64=True))
    monkeypatch.setattr(torch, "float64", torch.float32)
    with pytest.raises(BackendError, match="float64=False"):
        PortableSampler(CPU, config)
    PortableSampler(CPU, replace(config, watermark=Watermark(key=1)))
