"""Public objects survive copying and storing, and only those that hold a config hold its key."""

import copy
import io
import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import tokendraw
from tokendraw import Batch, SamplerConfig, SampleResult, Watermark
from tokendraw.backends.gaudi.emulation import EmulationError, Rule
from tokendraw.interface.generator import SeededGenerator
from tokendraw.testing.judge import parts
from tokendraw.vocab_parallel import RankError, Traffic, VocabParallelSampler

PLAIN = SamplerConfig(vocab_size=40, max_requests=2)
KEY = 0x1122334455667788


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


WAYS = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved]


def inputs(device, tokens):
    slots = torch.arange(2, device=device)
    batch = Batch(slots=slots, steps=slots + 1, seed=slots + 2)
    return 100 * torch.eye(40, device=device)[tokens], batch


def test_a_copy_of_a_sampler_that_has_drawn_outlives_the_original(target):
    backend, device = target
    sampler = tokendraw.create_sampler(device, PLAIN, backend=backend)
    sampler.sample(*inputs(device, [1, 2]))
    twins = [way(sampler) for way in WAYS]
    del sampler
    for twin in twins:
        assert twin.sample(*inputs(device, [3, 4])).tokens.tolist() == [3, 4]


@pytest.mark.parametrize("way", WAYS[1:])
def test_copies_of_a_used_batch_and_out_are_read_and_written_in_their_own_memory(way):
    sampler = tokendraw.create_sampler("cpu", PLAIN, backend="cpu")
    logits, batch = inputs("cpu", [1, 2])
    out = sampler.sample(logits, batch, out=SampleResult.empty(2, "cpu"))
    twin, twins_out = way((batch, out))
    twin.slots[0] = -1
    assert sampler.sample(logits.roll(1, 1), twin, out=twins_out).tokens.tolist() == [0, 3]
    assert out.tokens.tolist() == [1, 2]


@pytest.mark.parametrize("way", WAYS)
def test_records_come_back_equal(way):
    config = replace(PLAIN, watermark=Watermark(key=KEY, alpha=0.5))
    backends = tokendraw.list_backends()
    report = tokendraw.WarmupReport(variants=("a",), seconds=1.0)
    detection = tokendraw.detect(list(range(20)), config.watermark)
    for record in (config, config.watermark, *backends, report, Traffic(1, 2), detection):
        assert repr(way(record)) == repr(record)
    assert way(config) == config and way(tokendraw.Status.NAN) is tokendraw.Status.NAN
    generator = way(SeededGenerator(5, step=6))
    assert (generator.initial_seed(), generator.step) == (5, 6)
    result = tokendraw.sample(torch.eye(9), logprobs=1, mask_width=2, backend="portable")
    torch.testing.assert_close(parts(way(result)), parts(result))
    masks = tokendraw.HostMasks(result.masks)
    assert way(masks).lists().tolist() == way(masks.lists()).tolist() == [list(range(9))] * 9


@pytest.mark.parametrize("way", WAYS)
def test_errors_come_back_whole(way):
    for error in (
        tokendraw.SamplingError("failed", {3: 1}),
        tokendraw.BackendError("missing"),
        RankError("lost"),
        EmulationError(Rule.OVERFLOW, "in add"),
    ):
        twin = way(error)
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))


def test_what_a_marked_call_was_given_or_gave_holds_no_key():
    config = replace(PLAIN, watermark=Watermark(key=KEY), max_history=8)
    table = tokendraw.RequestTable(config, "cpu", backend="portable")
    batch = table.batch([table.add(tokendraw.SamplingParams(), [1])])
    sampler = tokendraw.create_sampler("cpu", config, backend="portable")
    out = sampler.sample(torch.zeros(1, 40), batch, out=SampleResult.empty(1, "cpu"))
    assert KEY.to_bytes(8, "little") in pickle.dumps(config)
    assert KEY.to_bytes(8, "little") not in pickle.dumps(out)


def test_a_split_sampler_is_copied_with_its_group_and_stored_only_for_its_rank(monkeypatch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sampler = VocabParallelSampler("cpu", PLAIN, backend="portable")
        grouped = VocabParallelSampler("cpu", PLAIN, backend="portable", group=dist.new_group())
        for twin in (*(way(sampler) for way in WAYS), copy.copy(grouped), copy.deepcopy(grouped)):
            assert twin.sample(*inputs("cpu", [3, 4])).tokens.tolist() == [3, 4]
        with pytest.raises(TypeError, match="process group"):
            pickle.dumps(grouped)
        stored = pickle.dumps(sampler)
        monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
        with pytest.raises(ValueError, match="stored by rank 0 of 1"):
            pickle.loads(stored)
    finally:
        dist.destroy_process_group()
