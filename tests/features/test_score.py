from math import inf, log, nan

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tokendraw
from tokendraw import HostMasks, masks_from_logits, score
from tokendraw.backends.portable import scoring


def as_masks(kept):
    return masks_from_logits(torch.zeros(kept.shape).where(kept, -inf), width=3)


def as_lists(kept):
    return HostMasks(as_masks(kept)).lists()


@pytest.mark.parametrize("form", [as_masks, as_lists])
def test_values_and_gradients_are_those_of_a_masked_log_softmax(monkeypatch, form):
    monkeypatch.setattr(scoring, "_chunk_size", lambda _: 30)
    torch.manual_seed(0)
    whole = torch.randn(3, 6, 13, requires_grad=True)
    logits, tokens = whole[:, :-1], torch.randint(11, (3, 5))
    kept = (torch.rand(3, 5, 11) < 0.3).scatter(2, tokens[..., None], True)
    temperature, weights = torch.tensor([[0.5], [1.0], [2.0]]), torch.randn(3, 5)
    levels = (logits[..., :11] / temperature[..., None]).masked_fill(~kept, -inf)
    due = levels.log_softmax(2).gather(2, tokens[..., None].clone())[..., 0].clone()
    tokens[0, 3:], kept[0, 3:], due[0, 3:] = -100, False, 0
    kept = kept.flatten(0, 1)
    found = score(logits, tokens, temperature=temperature, masks=form(kept), vocab_size=11)
    torch.testing.assert_close(found, due)
    torch.testing.assert_close(*(torch.autograd.grad(x, whole, weights) for x in (found, due)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_score_is_within_1e_5_of_the_rollouts_on_real_logits(real, dtype):
    logits = real[0].to(dtype)
    temperature = torch.tensor([0.1, 0.7, 1.0, 1.8]).repeat(3)
    result = tokendraw.sample(
        logits,
        temperature=temperature,
        top_p=[0.9] * 6 + [1] * 6,
        seed=range(12),
        step=0,
        mask_width=64,
        logprobs=0,
        logprobs_mode="processed",
    )
    for masks in (result.masks, HostMasks(result.masks).lists()):
        found = score(logits, result.tokens, temperature=temperature, masks=masks)
        torch.testing.assert_close(found, result.logprobs.chosen, rtol=0, atol=1e-5)


def test_a_row_that_cannot_be_scored_says_so_and_has_no_gradient():
    cases = [  # logits, token, temperature, score
        ([0, 0, nan], 2, 1, -inf),  # outside its mask
        ([-inf, -inf, 0], 0, 1, -inf),
        ([1, 1, 0], 0, 0, 0),
        ([1, 1, 0], 1, 0, -inf),
        ([nan, 0, 0], -1, 1, 0),
        ([0, 0, 0], 3, 1, nan),
        ([0, 1, 0], 0, -1, nan),
    ]
    logits, tokens, temperature, due = map(torch.tensor, zip(*cases, strict=True))
    masks = as_masks(torch.tensor([[True, True, False]] * len(cases)))
    found = score(logits.requires_grad_(), tokens, temperature=temperature, masks=masks)
    torch.testing.assert_close(found, due, equal_nan=True)
    found.backward(torch.ones(len(cases)))
    assert not logits.grad.any()


def test_infinities_and_tiny_temperatures_are_read_as_in_sampling():
    logits, tokens = torch.tensor([[0, inf, inf], [20, 20, 0]]).half(), torch.tensor([2, 1])
    assert score(logits, tokens, temperature=1e-40).tolist() == pytest.approx([log(0.5)] * 2)
    assert score(torch.tensor([[0, nan]]), torch.tensor([0])).isnan()


def test_masks_may_be_refilled_before_the_backward_pass():
    logits, masks = torch.zeros(1, 3, requires_grad=True), as_masks(torch.tensor([[1, 1, 0]]) > 0)
    found = score(logits, torch.tensor([0]), masks=masks)
    masks.packed.fill_(0b111)
    found.backward()
    assert logits.grad.tolist() == [[0.5, -0.5, 0]]


def test_what_a_rollout_made_under_inference_mode_can_be_trained_on_and_refilled():
    logits = torch.zeros(1, 3, requires_grad=True)
    with torch.inference_mode():
        tokens, temperature = torch.tensor([0]), torch.ones(1)
        masks = as_lists(torch.tensor([[1, 1, 0]]) > 0).to("cpu")
    found = score(logits, tokens, temperature=temperature, masks=masks)
    with torch.inference_mode():
        tokens.fill_(1), temperature.fill_(2)
    found.backward()
    assert logits.grad.tolist() == [[0.5, -0.5, 0]]


def test_only_the_gradient_is_as_large_as_the_logits(monkeypatch):
    monkeypatch.setattr(scoring, "_chunk_size", lambda _: 2000)
    whole = torch.zeros(4, 17, 1000, dtype=torch.bfloat16)
    logits, tokens = whole[:, :-1].requires_grad_(), torch.zeros(4, 16, dtype=torch.int64)
    masks, sizes = as_masks(torch.ones(64, 1000, dtype=torch.bool)), {}

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if isinstance(out := function(*args, **kwargs or {}), torch.Tensor):
                sizes[out.untyped_storage().data_ptr()] = out.untyped_storage().nbytes()
            return out

    with Allocations():
        torch.autograd.grad(score(logits, tokens, masks=masks).sum(), logits)
    del sizes[whole.data_ptr()]
    assert [size for size in sizes.values() if size > 8000] == [logits.numel() * 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": torch.tensor([0])}, r"tokens have shape \[1\]; these logits need \[2\]"),
        ({"tokens": torch.zeros(2)}, "int32 or int64"),
        ({"logits": torch.zeros(3)}, "logits must be"),
        ({"temperature": -1}, "temperature=-1"),
        ({"temperature": torch.ones(3)}, "does not broadcast"),
        ({"temperature": torch.ones(2, requires_grad=True)}, "gets no gradient"),
        ({"vocab_size": 4}, "vocab_size=4"),
        ({"masks": torch.ones(2, 3)}, "not Tensor"),
        ({"masks": (as_masks, 1, 3)}, "masks have 1 rows"),
        ({"masks": (as_lists, 3, 3)}, "masks have 3 lists"),
        ({"masks": (as_lists, 2, 4)}, "masks hold the id 3"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(changes, message):
    if isinstance(changes.get("masks"), tuple):
        form, *shape = changes["masks"]
        changes = {"masks": form(torch.ones(shape, dtype=torch.bool))}
    with pytest.raises(ValueError, match=message):
        score(**{"logits": torch.zeros(2, 3), "tokens": torch.tensor([0, 1]), **changes})
