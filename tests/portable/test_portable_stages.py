import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tokendraw
from tokendraw import Batch, SamplerConfig
from tokendraw.backends.portable import PortableSampler
from tokendraw.backends.portable import sampler as sampler_module
from tokendraw.backends.portable.masses import fixed_masses, to_float, total


def draw(logits, backend="portable", **settings):
    seeds = range(len(logits))
    return tokendraw.sample(logits, seed=seeds, step=0, backend=backend, **settings).tokens.tolist()


def tied_logits(rows, vocab_size):
    return torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0)).round()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        first = output[0] if isinstance(output, tuple | list) else output
        self.outputs.append((func.overloadpacket.__name__, first))
        return output


@pytest.mark.parametrize(
    ("stage", "replacement", "token"),
    [
        ("load", lambda logits, chunk: logits.float().roll(1, 1), 1),
        ("truncate", lambda logits, chunk: logits.masked_fill(logits != -20, -math.inf), 2),
        ("noise", lambda chunk: torch.tensor([[1, 1, 1, 1e-30]]), 3),
        ("pick", lambda scores, chunk: scores.argmin(1), 1),
    ],
)
def test_a_subclass_replaces_one_stage(stage, replacement, token):
    logits = torch.tensor([[0.0, -90.0, -20.0, -40.0]])
    batch = Batch(slots=torch.tensor([0]), steps=torch.tensor([0]), seed=torch.tensor([0]))
    vendor = type("Vendor", (PortableSampler,), {stage: staticmethod(replacement)})
    arguments = torch.device("cpu"), SamplerConfig(vocab_size=4)
    assert PortableSampler(*arguments).sample(logits, batch).tokens.tolist() == [0]
    assert vendor(*arguments).sample(logits, batch).tokens.tolist() == [token]


@pytest.mark.parametrize("top_k", [20, 1999])
def test_no_float64_no_sort_and_no_tensor_beyond_a_chunk(top_k, monkeypatch):
    monkeypatch.setattr(sampler_module, "_CHUNK_LOGITS_ON_CPU", 4000)
    logits = tied_logits(16, 2000)
    with Recorder() as recorder:
        tokens = draw(logits, top_k=top_k, top_p=0.9, min_p=0.01)
    assert tokens == draw(logits, "reference", top_k=top_k, top_p=0.9, min_p=0.01)
    for name, output in recorder.outputs:
        assert name not in ("sort", "argmax", "_local_scalar_dense")
        assert output.dtype != torch.float64
        assert name != "topk" or output.shape[1] == 20
        assert output.numel() <= 2 * 4096 or output.data_ptr() == logits.data_ptr()


def test_the_shortlist_and_the_full_search_give_the_same_tokens():
    logits = tied_logits(200, 1000)
    top_k, top_p = [2, 7, 40, 60, 0] * 40, [0.8, 1, 0.5, 0.95, 1] * 40
    shortlisted = draw(logits, top_k=top_k, top_p=top_p)
    searched = draw(logits, top_k=top_k, top_p=[*top_p[:-1], 0.9])
    assert shortlisted[:-1] == searched[:-1]
    assert shortlisted == draw(logits, "reference", top_k=top_k, top_p=top_p)


@pytest.mark.parametrize("tail", [0.0, -7.0, -14.0, -21.0])
def test_masses_keep_a_long_faint_tail_and_stay_in_int32(tail):
    levels = torch.full((1, 2**20), tail)
    levels[0, 0] = 0
    weights = fixed_masses(levels)
    share = to_float(weights)[0, 0] / total(weights)
    assert share.item() == pytest.approx(1 / (1 + (2**20 - 1) * math.exp(tail)), rel=2e-6)
    assert weights.long().sum(2).max() < 2**31
