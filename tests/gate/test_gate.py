"""Whatever is done to a tensor, every backend gives the right tokens or a `ValueError`."""

import warnings
from dataclasses import fields, is_dataclass, replace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

import tokendraw
from tokendraw import Batch, RequestTable, SamplerConfig, SampleResult, SamplingParams, VerifyResult
from tokendraw.backends.gaudi.from_probs import random_sample
from tokendraw.interface.verification import check_verify

VOCAB, DUE = 40, [7, 9]
PLAIN = SamplerConfig(vocab_size=VOCAB, max_requests=2)
FEATURED = replace(
    PLAIN,
    features=["penalties", "entropy", "masks", "rejection", "grammar", "forcing"],
    max_history=8,
    max_logprobs=2,
    max_logprob_token_ids=2,
    max_drafts=1,
    max_rows=4,
)


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


class Subclass(torch.Tensor):
    pass


def freed(tensor):
    tensor = torch.cat([tensor, tensor])[len(tensor) :]  # so that its address is not null
    tensor.untyped_storage().resize_(0)
    return tensor


def shrunk(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(tensor.nbytes - 1)
    return tensor


def misaligned(tensor):
    if not tensor.is_cpu:
        pytest.skip("only host memory can be had at any address")
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


def quietly(make):
    def made(tensor):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls these prototypes
            return make(tensor)

    return made


READABLE = {
    "wrapper": Wrapper,
    "collective": collectives.AsyncCollectiveTensor,
    "subclass": lambda tensor: tensor.as_subclass(Subclass),
    "parameter": lambda tensor: torch.nn.Parameter(tensor, tensor.is_floating_point()),
    "negated": lambda tensor: torch._neg_view(-tensor),
    "misaligned": misaligned,
}
UNREADABLE = {
    "freed": freed,
    "shrunk": shrunk,
    "freed collective": lambda tensor: collectives.AsyncCollectiveTensor(freed(tensor)),
    "fake": lambda tensor: FakeTensorMode(allow_non_fake_inputs=True).from_tensor(tensor),
    "meta": lambda tensor: tensor.to("meta"),
    "functional": torch._to_functional_tensor,
    "nested": quietly(lambda tensor: torch.nested.nested_tensor(list(tensor))),
    "sparse": lambda tensor: tensor.to_sparse(),
    "compressed": quietly(lambda tensor: torch.atleast_2d(tensor).to_sparse_csr()),
}
CHANGES = {
    "emptied": lambda tensor: tensor.set_(),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "widened": lambda tensor: setattr(tensor, "data", tensor.double()),
    "recast in place": lambda tensor: setattr(
        tensor, "data", tensor.view(torch.int16 if tensor.itemsize > 2 else torch.bool)
    ),
    "cut in place": lambda tensor: tensor.resize_(len(tensor) - 1, *tensor.shape[1:]),
    "given a dimension": lambda tensor: tensor.unsqueeze_(0),
    "expanded in place": lambda tensor: tensor.as_strided_(tensor.shape, [0] * tensor.ndim),
}


def peaked(device, tokens=DUE):
    return 100 * torch.eye(VOCAB, device=device)[tokens]


def own_batch(device, **more):
    slots = torch.arange(2, device=device)
    ones = torch.ones(2, device=device)
    given = {"slots": slots, "steps": slots + 3, "seed": slots + 5, "temperature": ones}
    return Batch(**given | more)


def verification(device):
    table = RequestTable(FEATURED, device, backend="portable")
    batch = table.batch(
        [table.add(SamplingParams(seed=seed, presence_penalty=1), [1]) for seed in range(2)],
        drafts=torch.tensor([[7], [3]], device=device),
        grammar_mask=torch.full((4, 2), -1, dtype=torch.int32, device=device),
        forced_tokens=torch.full((4,), -1, device=device),
    )
    return peaked(device, [7, 8, 9, 1]), batch, VerifyResult.empty(batch, FEATURED)


def tensors_of(record, path=""):
    for field in fields(Batch if isinstance(record, Batch) else record):
        if isinstance(value := getattr(record, field.name), torch.Tensor):
            yield path + field.name, value
        elif is_dataclass(value) and field.name != "config":
            yield from tensors_of(value, f"{path}{field.name}.")


@pytest.fixture
def sampler(target):
    """It has drawn already, so that whatever can be remembered is."""
    backend, device = target
    sampler = tokendraw.create_sampler(device, PLAIN, backend=backend)
    result = sampler.sample(peaked(device), own_batch(device), out=SampleResult.empty(2, device))
    assert result.tokens.tolist() == DUE
    return sampler


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_inputs_whose_values_are_not_in_their_memory_are_read_by_value(sampler):
    device = sampler.device
    for name, wrap in READABLE.items():
        if name != "misaligned" or device.type == "cpu":
            given = {key: wrap(tensor) for key, tensor in tensors_of(own_batch(device))}
            result = sampler.sample(wrap(peaked(device)), Batch(**given))
            assert (result.tokens.tolist(), result.status.tolist()) == (DUE, [0, 0]), name


def test_a_wrapped_setting_is_read_anew_at_each_call(sampler):
    temperature = torch.ones(2, device=sampler.device)
    batch = own_batch(sampler.device, temperature=Wrapper(temperature))
    assert sampler.sample(peaked(sampler.device), batch).status.tolist() == [0, 0]
    temperature[1] = -1
    assert sampler.sample(peaked(sampler.device), batch).status.tolist() == [0, 3]


def test_a_zero_tensor_is_zeros(sampler):
    device = sampler.device
    zeros, batch = torch._efficientzerotensor((2, VOCAB), device=device), own_batch(device)
    due = sampler.sample(torch.zeros(2, VOCAB, device=device), batch).tokens
    assert torch.equal(sampler.sample(zeros, batch).tokens, due)


def test_a_collectives_result_is_awaited_and_a_dtensor_is_refused(target, group):
    backend, device = target
    summed = collectives.all_reduce(peaked(device), "sum", group)
    assert type(summed) is collectives.AsyncCollectiveTensor
    assert tokendraw.sample(summed, backend=backend).tokens.tolist() == DUE
    sharded = DTensor.from_local(peaked(device), DeviceMesh.from_group(group, device), [Shard(1)])
    with pytest.raises(ValueError, match="DTensor"):
        tokendraw.sample(sharded, backend=backend)


def test_a_tensor_with_no_values_is_refused_wherever_it_is_given(target, sampler):
    backend, device = target
    logits, batch, out = peaked(device), own_batch(device), SampleResult.empty(2, device)
    verifier = tokendraw.create_sampler(device, FEATURED, backend=backend)
    rows, drafted, _ = verification(device)
    uses = {
        "logits": lambda f: sampler.sample(f(logits), batch),
        "steps": lambda f: sampler.sample(logits, replace(batch, steps=f(batch.steps))),
        "out": lambda f: sampler.sample(logits, batch, out=replace(out, status=f(out.status))),
        "drafts": lambda f: verifier.verify(rows, drafted, draft_logits=f(logits[:, None])),
        "one call": lambda f: tokendraw.sample(f(logits), backend=backend),
        "masks": lambda f: tokendraw.masks_from_logits(f(logits), backend=backend),
    }
    for use, call in uses.items():
        for name, spoil in UNREADABLE.items():
            with pytest.raises(ValueError):
                call(spoil)
                pytest.fail(f"{use} took a {name} tensor")


def test_what_only_torch_ops_read_is_refused_likewise():
    """torch itself follows the address of a freed tensor."""
    logits, tokens = peaked("cpu"), torch.tensor(DUE)
    result = tokendraw.sample(logits, mask_width=2, logprobs=1, backend="portable")
    masks, logprobs = result.masks, result.logprobs
    uses = {
        "logits": lambda f: tokendraw.score(f(logits), tokens),
        "tokens": lambda f: tokendraw.score(logits, f(tokens)),
        "temperature": lambda f: tokendraw.score(logits, tokens, temperature=f(torch.ones(2))),
        "masks": lambda f: tokendraw.score(
            logits, tokens, masks=replace(masks, packed=f(masks.packed))
        ),
        "dense": lambda f: replace(masks, packed=f(masks.packed)).to_dense(),
        "lists": lambda f: tokendraw.HostMasks(replace(masks, counts=f(masks.counts))).lists(),
        "plain lists": lambda f: replace(masks, counts=f(masks.counts)).tolist(),
        "joined": lambda f: type(masks).cat([masks, replace(masks, counts=f(masks.counts))]),
        "logprobs": lambda f: replace(logprobs, rank=f(logprobs.rank)).tolist(),
        "setting": lambda f: tokendraw.sample(logits, top_k=f(tokens), backend="portable"),
        "status": lambda f: replace(result, status=f(result.status)).check(),
        "probs": lambda f: random_sample(f(logits.softmax(1)), {}),
    }
    for use, call in uses.items():
        call(collectives.AsyncCollectiveTensor)
        for name, spoil in UNREADABLE.items():
            with pytest.raises(ValueError):
                call(spoil)
                pytest.fail(f"{use} took a {name} tensor")


def test_scoring_on_shapes_alone_still_works():
    assert tokendraw.score(peaked("meta"), torch.tensor(DUE, device="meta")).shape == (2,)


@pytest.mark.parametrize("name", ["wrapper", "collective", "negated"])
def test_an_out_that_cannot_be_written_in_place_is_refused(sampler, name):
    out = SampleResult.empty(2, sampler.device)
    out = replace(out, tokens=READABLE[name](out.tokens))
    with pytest.raises(ValueError, match=r"out\.tokens"):
        sampler.sample(peaked(sampler.device), own_batch(sampler.device), out=out)


def test_a_call_under_a_transform_or_a_fake_mode_is_refused(sampler):
    logits, batch = peaked(sampler.device), own_batch(sampler.device)

    def draw(given):
        return sampler.sample(given, batch).tokens.sum().float()

    for transform, given in [
        (torch.vmap, logits[None]),
        (torch.func.grad, logits),
        (torch.func.functionalize, logits),
    ]:
        with pytest.raises(ValueError, match="no memory"):
            transform(draw)(given)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(ValueError, match=r"[Ff]ake"):
        draw(logits)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("used", [False, True])
def test_a_change_to_any_tensor_of_a_record_is_noticed(change, used):
    """Every backend has the one gate, so its promise to third parties stands for them all."""
    sampler = tokendraw.create_sampler("cpu", FEATURED, backend="reference")
    for role in (1, 2):
        for name in dict(tensors_of(verification("cpu")[role])):
            call = logits, batch, out = verification("cpu")
            if used:
                check_verify(sampler, logits, batch, None, out)
            tensor = dict(tensors_of(call[role]))[name]
            if tensor.dtype is torch.uint8 and change == "recast in place":
                tensor.data = tensor.view(torch.int8)
            else:
                CHANGES[change](tensor)
            with pytest.raises(ValueError):
                check_verify(sampler, logits, batch, None, out)
                pytest.fail(f"{name} was {change}")


@pytest.mark.parametrize("change", CHANGES)
def test_every_backend_notices_a_change_after_a_first_call(sampler, change):
    logits = peaked(sampler.device)
    batch, out = own_batch(sampler.device), SampleResult.empty(2, sampler.device)
    sampler.sample(logits, batch, out=out)
    CHANGES[change](batch.steps)
    with pytest.raises(ValueError):
        sampler.sample(logits, batch, out=out)


def test_an_out_whose_storage_comes_back_smaller_is_noticed(sampler):
    logits, batch = peaked(sampler.device), own_batch(sampler.device)
    out = sampler.sample(logits, batch, out=SampleResult.empty(2, sampler.device))
    out.tokens.untyped_storage().resize_(0)
    out.tokens.untyped_storage().resize_(8)  # often at the old address
    with pytest.raises(ValueError, match=r"out\.tokens"):
        sampler.sample(logits, batch, out=out)


def test_tensors_that_have_only_moved_are_followed(target):
    """As an engine that sleeps frees its memory, and later fills it in again."""
    backend, device = target
    sampler = tokendraw.create_sampler(device, FEATURED, backend=backend)
    logits, batch, out = verification(device)
    due = [[7, 8], [9, -1]]
    assert sampler.verify(logits, batch, out=out).tokens.tolist() == due
    for _, tensor in (*tensors_of(batch), *tensors_of(out)):
        old, tensor.data = tensor.data, tensor.clone()
        old.fill_(77)
    out.tokens.zero_()
    out.rows.tokens.zero_()
    assert sampler.verify(logits, batch, out=out).tokens.tolist() == due
    assert out.rows.tokens[:3].tolist() == [7, 8, 9]


def test_an_out_that_is_also_an_input_gets_the_right_tokens(sampler):
    device = sampler.device
    batch, status = own_batch(device), torch.empty(2, dtype=torch.int32, device=device)
    out = SampleResult(tokens=batch.slots, status=status)
    assert sampler.sample(peaked(device), batch, out=out).check().tokens.tolist() == DUE
    logits = peaked(device, [7, 0])
    out = SampleResult(tokens=logits[1, :4].view(torch.int64), status=status)
    assert sampler.sample(logits, own_batch(device), out=out).check().tokens.tolist() == [7, 0]


def test_the_parts_of_an_out_may_share_a_buffer_but_not_overlap(sampler):
    logits, batch = peaked(sampler.device), own_batch(sampler.device)
    words = torch.empty(6, dtype=torch.int32, device=sampler.device)
    out = SampleResult(tokens=words[:4].view(torch.int64), status=words[4:])
    assert sampler.sample(logits, batch, out=out).tokens.tolist() == DUE
    with pytest.raises(ValueError, match="overlap"):
        sampler.sample(logits, batch, out=replace(out, status=words[3:5]))


def test_an_out_from_inference_mode_is_filled_outside_it(target):
    backend, device = target
    sampler = tokendraw.create_sampler(device, FEATURED, backend=backend)
    with torch.inference_mode():
        logits, batch, out = verification(device)
    assert sampler.verify(logits, batch, out=out).tokens.tolist() == [[7, 8], [9, -1]]


def test_going_in_and_out_of_inference_mode_does_not_check_a_record_again():
    sampler = tokendraw.create_sampler("cpu", FEATURED, backend="reference")
    logits, batch, out = verification("cpu")
    seals = []
    for inference in (False, True) * 3:
        with torch.inference_mode(inference):
            check_verify(sampler, logits, batch, None, out)
        seals.append((batch._seal, batch.state._seal, out._seal))
    assert len(set(seals[1:])) == 1


def test_a_verification_with_no_rows_is_invalid(target):
    backend, device = target
    config = replace(PLAIN, features=["speculation"])
    none, one = (torch.zeros(size, dtype=torch.int64, device=device) for size in (0, 1))
    drafts = tokendraw.Drafts(
        tokens=one[None], owners=none, depths=none, first_rows=one, counts=one
    )
    batch = Batch(slots=none, steps=none, seed=one, drafts=drafts)
    sampler = tokendraw.create_sampler(device, config, backend=backend)
    result = sampler.verify(peaked(device, []), batch)
    assert (result.tokens.tolist(), result.status.tolist()) == ([[-1, -1]], [3])


@pytest.mark.parametrize("target", [("cpu", "cpu")], indirect=True)
def test_compiled_callers_pass_the_gate_too(sampler):
    batch = own_batch("cpu")
    draw = torch.compile(lambda logits: sampler.sample(logits, batch).tokens, backend="eager")
    assert draw(peaked("cpu")).tolist() == DUE
    batch.steps.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        draw(peaked("cpu"))
