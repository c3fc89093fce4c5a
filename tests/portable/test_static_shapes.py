"""`static_shapes` as a vendor uses it. Gaudi's tests hold it to a device's limits."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch

from tokendraw import RequestTable, SamplerConfig, SamplingParams
from tokendraw.backends.gaudi.sampler import GaudiSampler
from tokendraw.backends.portable import PortableSampler
from tokendraw.testing.judge import Judge
from tokendraw.testing.setups import SETUPS, SIZES
from tokendraw.testing.traffic import Traffic

CPU = torch.device("cpu")
GUIDE = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")


class Static(PortableSampler):
    def __init__(self, device, config):
        super().__init__(device, config, static_shapes=True)
        self.steps = []

    def run_graph(self, step, *args):
        self.steps.append((step, [arg.shape for arg in args if isinstance(arg, torch.Tensor)]))
        return step(*args)


def mixed_call(config, rows):
    traffic, table = Traffic(config, seed=rows), RequestTable(config, CPU, backend="portable")
    slots = []
    for request in (traffic.request() for _ in range(rows)):
        history = request.pop("prompt"), request.pop("output")
        slots.append(table.add(SamplingParams(**request), *history))
    return traffic.logits(rows), table.batch(slots, **traffic.by_row(rows))


@pytest.mark.parametrize("setup", ["everything", "marked"])
def test_any_requests_of_one_bucket_take_the_same_steps_to_the_references_result(setup):
    config, seen = SamplerConfig(**SIZES | SETUPS[setup]), []
    for rows in (9, 16):
        sampler, (logits, batch) = Static(CPU, config), mixed_call(config, rows)
        assert not Judge(config, logits, batch).faults(sampler.sample(logits, batch))
        seen.append(sampler.steps)
    assert seen[0] == seen[1] != []


def test_a_copy_samples_as_the_original_does():
    sampler = Static(CPU, SamplerConfig(**SIZES))
    copies = copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))
    call = mixed_call(sampler.config, 3)
    for each in copies:
        assert each.sample(*call).tokens.tolist() == sampler.sample(*call).tokens.tolist()
        assert each.steps


def test_the_guides_sampler_compiles_every_step_whole():
    (code,) = [b for b in re.findall(r"```python\n(.*?)```", GUIDE, re.S) if "GraphSampler" in b]
    exec(code, names := {"torch": torch, "PortableSampler": PortableSampler})
    config = SamplerConfig(**SIZES)
    logits, batch = mixed_call(config, 3)
    result = names["GraphSampler"](CPU, config).sample(logits, batch)
    assert not Judge(config, logits, batch).faults(result)


def test_an_older_subclass_keeps_its_own_init_and_helpers_of_the_newer_names():
    class Older(PortableSampler):
        run_graph = end_graph = None

        def __init__(self, device, config):
            self.device, self.config = device, config

    config = SamplerConfig(**SIZES)
    logits, batch = mixed_call(config, 3)
    assert not Judge(config, logits, batch).faults(Older(CPU, config).sample(logits, batch))


def test_gaudi_overrides_only_what_the_guide_offers():
    overridden = {n for n in vars(GaudiSampler) if n in vars(PortableSampler) and n[:2] != "__"}
    assert "run_graph" in overridden
    assert [name for name in overridden if not re.search(rf"`{name}[`(]", GUIDE)] == []
