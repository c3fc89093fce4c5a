"""`score` and `score_hidden` against autograd in float64. Any backend serves them."""

from math import inf, nan

import pytest
import torch

from ... import MaskLists, masks_from_logits, score, score_hidden

pytestmark = pytest.mark.tokendraw_capability("scoring")

VOCAB, WIDTH = 2203, 72
# How many ids each row keeps: narrow masks and wide ones, and None for no mask.
SIZES = [5, 1, 70, 40, None, 17, 2, 700, 64]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def _problem(sizes=SIZES, vocab=VOCAB, width=WIDTH):
    """Its logits are sixteenths that every dtype holds exactly, and many of them tie."""
    torch.manual_seed(0)
    rows = len(sizes)
    hidden = torch.randint(-2, 3, (rows, width)) * (torch.rand(rows, width) < 64 / width) / 4
    weight, bias = torch.randint(-2, 3, (vocab + 5, width)) / 4, torch.randint(9, (vocab + 5,)) / 8
    kept = torch.stack([torch.randperm(vocab) < (size or vocab) for size in sizes])
    tokens = kept.float().multinomial(1)[:, 0]
    return [hidden, weight, bias], tokens, kept


def _masks(form, kept, subject):
    if form == "lists":
        return MaskLists.from_dense(kept)
    logits = torch.where(kept, 0, -inf).to(subject.device)
    return masks_from_logits(logits, width=48, backend="portable") if form == "slots" else None


def _due(logits, tokens, kept, temperature, named, top):
    logprobs = (logits / temperature[:, None]).masked_fill(~kept, -inf).log_softmax(1)
    order = logprobs.argsort(dim=1, descending=True, stable=True)
    best = logprobs.gather(1, order[:, :top])
    return {
        "chosen": logprobs.gather(1, tokens[:, None])[:, 0],
        "entropy": -(logprobs.exp() * logprobs.masked_fill(~kept, 0)).sum(1),
        "rank": (order == tokens[:, None]).int().argmax(1) + 1,
        "top_ids": order[:, :top].masked_fill(best == -inf, -1),
        "top": best,
        "named": logprobs.gather(1, named.clamp(min=0)).masked_fill(named < 0, 0),
    }


def _gradients(fields, leaves):
    """Of a loss in which each finite entry has a weight of its own."""
    generator, loss = torch.Generator().manual_seed(1), 0
    for name in ("chosen", "entropy", "top", "named"):
        values = fields[name]
        weights = torch.randn(values.shape, generator=generator).to(values.device)
        loss = loss + (values.where(values.isfinite(), 0) * weights).sum()
    return torch.autograd.grad(loss, leaves)


def _compare(found, leaves, due, exact_leaves):
    for name, values in due.items():
        got = getattr(found, name).detach().cpu().double()
        torch.testing.assert_close(got, values.detach().double(), rtol=0, atol=2e-5, msg=name)
    pairs = zip(_gradients(vars(found), leaves), _gradients(due, exact_leaves), strict=True)
    for got, exact in pairs:
        error = (got.cpu().double() - exact).norm() / exact.norm()
        assert error < TOLERANCES[got.dtype], f"the gradient of shape {list(got.shape)}"


def _leaves(tensors, *where):
    return [tensor.detach().to(*where).requires_grad_() for tensor in tensors]


def _extras(tokens):
    """The named ids repeat the token and each other, and one is padding."""
    named = torch.stack([tokens, tokens.roll(1), tokens, torch.full_like(tokens, -1)], 1)
    return torch.linspace(0.5, 1.5, len(tokens)), named


@pytest.mark.parametrize("form", ["none", "lists", "slots"])
def test_scores_of_logits_and_their_gradient_are_those_of_float64(subject, form):
    (hidden, weight, bias), tokens, kept = _problem()
    kept |= form == "none"
    (temperature, named), logits = _extras(tokens), hidden @ weight.T + bias
    options = {"temperature": temperature, "named": named, "top": 7, "vocab_size": VOCAB}
    options |= {"masks": _masks(form, kept, subject), "backend": subject.name}
    for dtype in subject.size(subject.dtypes, emulated=[subject.model_dtype]):
        leaves, exact = _leaves([logits], subject.device, dtype), _leaves([logits], torch.float64)
        found = score(*leaves, tokens.to(subject.device), entropy=True, rank=True, **options)
        _compare(
            found, leaves, _due(exact[0][:, :VOCAB], tokens, kept, temperature, named, 7), exact
        )


@pytest.mark.parametrize(("form", "cap"), [("none", 3.0), ("lists", None), ("slots", 3.0)])
def test_scores_of_hidden_states_and_their_gradients_are_those_of_float64(subject, form, cap):
    vocab = subject.size(VOCAB, emulated=75)
    tensors, tokens, kept = _problem(subject.size(SIZES, emulated=SIZES[:5]), vocab)
    kept |= form == "none"
    temperature, named = _extras(tokens)
    options = {"temperature": temperature, "named": named, "top": 7, "vocab_size": vocab}
    options |= {"masks": _masks(form, kept, subject), "logit_scale": 0.75, "soft_cap": cap}
    options |= {"entropy": True, "rank": True, "backend": subject.name}
    for dtype in subject.size(subject.dtypes, emulated=[subject.model_dtype]):
        leaves, exact = _leaves(tensors, subject.device, dtype), _leaves(tensors, torch.float64)
        found = score_hidden(*leaves[:2], tokens.to(subject.device), bias=leaves[2], **options)
        logits = torch.nn.functional.linear(*exact)[:, :vocab] * 0.75
        logits = logits if cap is None else cap * (logits / cap).tanh()
        _compare(found, leaves, _due(logits, tokens, kept, temperature, named, 7), exact)


def test_a_soft_cap_far_above_the_logits_leaves_them_as_they_are(subject):
    (hidden, weight, _), tokens, _ = _problem([None, None], 75)
    due = (hidden @ weight.T).double().log_softmax(1).gather(1, tokens[:, None])[:, 0]
    leaves = [tensor.to(subject.device, subject.model_dtype) for tensor in (hidden, weight)]
    found = score_hidden(*leaves, tokens.to(subject.device), soft_cap=1e5, backend=subject.name)
    torch.testing.assert_close(found.cpu().double(), due, rtol=0, atol=2e-5)


def test_a_token_that_many_rows_keep_gets_the_same_gradient_on_every_run(subject):
    if subject.target.emulated:
        pytest.skip("an emulation has no threads to race")
    rows = 3000
    tensors, tokens, kept = _problem([4] * (rows - 2) + [None, 90], 100, 1100)
    kept[:, 3] = True
    temperature, named = _extras(tokens)
    options = {"temperature": temperature, "named": named, "top": 2, "vocab_size": 100}
    options |= {"masks": _masks("lists", kept, subject), "backend": subject.name, "entropy": True}

    def run(tensors):
        hidden, weight, bias = leaves = _leaves(tensors, subject.device)
        tokens_there = tokens.to(subject.device)
        return score_hidden(hidden, weight, tokens_there, bias=bias, rank=True, **options), leaves

    exact = _leaves(tensors, torch.float64)
    logits = torch.nn.functional.linear(*exact)[:, :100]
    _compare(*run(tensors), _due(logits, tokens, kept, temperature, named, 2), exact)
    rough = [tensor + torch.randn_like(tensor) / 9 for tensor in tensors]
    first, second = (_gradients(vars(found), leaves) for found, leaves in (run(rough), run(rough)))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("masked", [False, True])
def test_a_row_that_cannot_be_scored_says_so_and_harms_no_other(subject, masked):
    cases = [  # logits, token, temperature, score
        ([0, -inf, 0], 1, 1, -inf),
        ([-inf, -inf, -inf], 0, 1, -inf),
        ([0, 1, 1], 1, 0, 0),
        ([0, 1, 1], 2, 0, -inf),
        ([nan, 0, 0], -1, 1, 0),
        ([0, 0, 0], 3, 1, nan),
        ([0, 1, 0], 0, -1, nan),
        ([0, 1, 0], 0, nan, nan),
        ([0, -inf, 0], 0, inf, nan),
        ([0, 1, 0], 1, 1e-40, 0),
        ([0, inf, -inf], 1, 1, 0),
        ([0, inf, nan], 0, 1, nan),
    ]
    logits, tokens, temperature, due = map(torch.tensor, zip(*cases, strict=True))
    masks = MaskLists.from_lists([[[0, 1, 2]] * len(cases)]) if masked else None
    (logits,), tokens = _leaves([logits], subject.device), tokens.to(subject.device)
    found = score(logits, tokens, temperature=temperature, masks=masks, backend=subject.name)
    torch.testing.assert_close(found.cpu(), due, equal_nan=True)
    found.backward(torch.ones_like(found))
    assert not logits.grad[:-1].any()
    assert logits.grad[-1].isnan().all(), "a gradient scaler has to see an overflow"


def test_padding_and_rows_of_the_head_that_no_mask_keeps_are_never_read(subject):
    (hidden, weight, _), tokens, kept = _problem([3, 9, 4], 30)
    options = {"masks": _masks("lists", kept, subject), "backend": subject.name}
    tokens[1], results = -100, []
    for filler in (0, nan):
        hidden[1], weight[:30][~kept.any(0)] = filler, filler
        leaves = _leaves([hidden, weight], subject.device)
        found = score_hidden(*leaves, tokens.to(subject.device), **options)
        results.append([found, *torch.autograd.grad(found.sum(), leaves)])
    assert all(map(torch.equal, *results))
    assert results[0][1].any(1).tolist() == [True, False, True]
