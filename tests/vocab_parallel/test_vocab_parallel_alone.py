"""What needs no second process."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from split_cases import CASES, VOCAB, config_of, play
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokendraw import (
    BackendError,
    Batch,
    RequestTable,
    Sampler,
    SamplerConfig,
    SampleResult,
    SamplingParams,
    create_sampler,
    select_backend,
)
from tokendraw.backends.portable.slices import TorchSlice
from tokendraw.interface.keys import ids_of, logits_of
from tokendraw.interface.slices import DIGITS
from tokendraw.vocab_parallel import Traffic, VocabParallelSampler

CONFIG = SamplerConfig(vocab_size=100, max_requests=2)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("feature", ["masks", "processors", "rejection", "speculation"])
def test_a_feature_that_it_lacks_is_refused_by_name(feature):
    with pytest.raises(BackendError, match=feature):
        VocabParallelSampler("cpu", SamplerConfig(vocab_size=100, features=[feature]))


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        VocabParallelSampler("cpu", CONFIG)


@pytest.mark.parametrize("option", [{"max_top_k": 0}, {"max_top_k": 2049}, {"columns": -1}])
def test_a_bad_option_is_named(group, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        VocabParallelSampler("cpu", CONFIG, **option)


@pytest.mark.parametrize("max_top_k", [None, 4])
def test_it_is_a_sampler_that_leaves_nothing_behind_for_the_next_call(group, max_top_k):
    with torch.inference_mode():
        sampler = VocabParallelSampler("cpu", CONFIG, max_top_k=max_top_k)
        table = RequestTable(CONFIG, "cpu")
        slots = [table.add(SamplingParams(top_k=2)) for _ in range(2)]
        assert sampler.sample(torch.eye(100)[[7, 8]] * 900, table.batch(slots)).tokens[1] == 8
    assert isinstance(sampler, Sampler) and sampler.warmup().variants
    out = SampleResult.empty(1, "cpu")
    assert sampler.sample(torch.eye(100)[[9]] * 90, table.batch([0]), out=out) is out
    assert out.tokens.tolist() == [9]
    assert len(sampler.sample(torch.empty(0, 100), table.batch([])).tokens) == 0
    assert sampler.traffic == Traffic()


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("portable", "search-vllm"),
        ("portable", "search-watermark"),
        ("gaudi-emulated", "shortlist-llama.cpp"),
    ],
)
def test_a_backend_without_slice_operations_gets_those_in_torch(group, backend, name):
    case = CASES[name]
    split = VocabParallelSampler("cpu", config_of(case), max_top_k=case.max_top_k, backend=backend)
    reference = create_sampler("cpu", config_of(case), backend="reference")
    found, due = (play(case, 0, "cpu", sampler.sample) for sampler in (split, reference))
    torch.testing.assert_close(found, due, rtol=2e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_count_past_16_bits_is_charged_in_its_own_slice_alone(backend):
    config = SamplerConfig(
        vocab_size=100, max_requests=1, features=["penalties"], max_history=80_000
    )
    table = RequestTable(config, "cpu")
    batch = table.batch([table.add(SamplingParams(frequency_penalty=1), [], [5, 71] * 40_000)])
    create = select_backend("cpu", backend=backend).slices or TorchSlice
    operations = create(torch.device("cpu"), config, 70, 73)
    logits = torch.zeros(1, 3)
    operations.scan(logits, batch)
    keys = operations.likeliest(3)[0, 1:]
    assert (ids_of(keys).tolist(), logits_of(keys).tolist()) == ([70, 72, 71], [0, 0, -40_000])


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_an_engines_own_batch_gets_logprobs_without_lists(group, backend):
    config = replace(CONFIG, features=["entropy"], max_logprobs=0, max_logprob_token_ids=0)
    logits, slots = torch.linspace(-3, 3, 200).view(2, 100), torch.arange(2)
    batch = Batch(slots=slots, steps=slots, seed=slots)
    found = VocabParallelSampler("cpu", config, backend=backend).sample(logits, batch)
    due = create_sampler("cpu", config, backend="reference").sample(logits, batch)
    torch.testing.assert_close(vars(found.logprobs), vars(due.logprobs))


def test_a_copy_does_not_use_the_scratch_memory_of_the_original():
    table = RequestTable(CONFIG, "cpu")
    batch = table.batch([table.add(SamplingParams(temperature=0))])
    original = select_backend("cpu", backend="cpu").slices(torch.device("cpu"), CONFIG, 0, 100)
    rows = torch.eye(100)
    original.scan(rows[7:8], batch)
    twin = copy.deepcopy(original)
    twin.scan(rows[90:91], batch)
    assert [ids_of(each.likeliest(1))[0, 1] for each in (original, twin)] == [7, 90]


class Widest(TorchDispatchMode):
    """The most columns that a torch op has read or made, views aside."""

    columns = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten.new_empty.default:
            tensors = [part for part in tree_leaves((args, result)) if torch.is_tensor(part)]
            self.columns = max([self.columns, *(t.shape[-1] for t in tensors if t.ndim)])
        return result


@pytest.mark.parametrize("name", ["search-transformers", "shortlist-transformers"])
def test_no_torch_op_goes_over_the_slice(group, name):
    case, widest = CASES[name], Widest()
    sampler = VocabParallelSampler("cpu", config_of(case), max_top_k=case.max_top_k, backend="cpu")
    sampler.warmup()

    def sample(logits, batch):
        with widest:
            return sampler.sample(logits, batch)

    play(case, 0, "cpu", sample)
    assert 0 < widest.columns <= DIGITS < VOCAB


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        by_integers = op is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.int64
        assert torch.Tag.data_dependent_output not in op.tags, op
        assert torch.Tag.dynamic_output_shape not in op.tags or by_integers, op
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["search-vllm", "shortlist-vllm", "shortlist-llama.cpp"])
def test_no_torch_op_reads_a_value_back_to_the_host(group, name):
    case = CASES[name]
    sampler = VocabParallelSampler("cpu", config_of(case), max_top_k=case.max_top_k, backend="cpu")

    def sample(logits, batch):
        with NoHostReads():
            return sampler.sample(logits, batch)

    play(case, 0, "cpu", sample)
