"""What lies above the backends: routes, runs of rows, torch's modes, and refusals."""

import os
import subprocess
import sys
from dataclasses import replace
from math import nan
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tokendraw
from tokendraw import MaskLists, masks_from_logits, score, score_hidden
from tokendraw.rl import sources, supports, tiles

VOCAB, WIDTH = 300, 16
EXTRAS = {"entropy": True, "rank": True, "top": 3, "named": torch.tensor([0, 7])}


@pytest.fixture(autouse=True)
def _portable(monkeypatch):
    monkeypatch.setenv("TOKENDRAW_BACKEND", "portable")


def problem(shape=(3, 11), dtype=torch.float32):
    """Narrow masks, wide ones and none, and some padding."""
    torch.manual_seed(0)
    sizes = (*shape, WIDTH), (VOCAB, WIDTH), (VOCAB,)
    leaves = [(torch.randn(size) / 2).to(dtype).requires_grad_() for size in sizes]
    order = torch.rand(*shape, VOCAB).argsort()
    sizes = torch.tensor([1, 4, 30, 200, VOCAB])[torch.randint(5, (*shape, 1))]
    tokens = order.argmin(-1).masked_fill(torch.rand(shape) < 0.2, -100)
    return leaves, tokens, (order < sizes) & (tokens[..., None] >= 0)


def ours(hidden, weight, bias, tokens, **options):
    return score_hidden(hidden, weight, tokens, bias=bias, **options)


def through_logits(hidden, weight, bias, tokens, **options):
    return score(F.linear(hidden, weight, bias), tokens, **options)


def results(function, leaves, tokens, **options):
    found = function(*leaves, tokens, **EXTRAS, **options)
    loss = found.chosen + found.entropy / 3 + found.top.exp()[..., 1] + found.named.exp().sum(-1)
    return vars(found), torch.autograd.grad(loss.sum(), [x for x in leaves if x.requires_grad])


def slots(kept):
    return masks_from_logits(kept.flatten(0, -2).log(), width=8)


@pytest.mark.parametrize("form", [lambda kept: None, MaskLists.from_dense, slots])
def test_the_result_is_that_of_score_however_the_rows_are_cut(monkeypatch, form):
    leaves, tokens, kept = problem()
    options = {"masks": form(kept), "temperature": torch.tensor([[0.6], [0], [1.4]])}
    due = results(through_logits, leaves, tokens, **options)
    torch.testing.assert_close(results(ours, leaves, tokens, **options), due)
    monkeypatch.setattr(sources, "_TILE_BYTES", 4000)
    monkeypatch.setattr(sources, "_MOST_ROWS", 6)
    monkeypatch.setattr(supports, "_MOST_PAIRS", 40)
    monkeypatch.setattr(tiles, "_MOST_CANDIDATES", 400)
    for function in (ours, through_logits):
        torch.testing.assert_close(results(function, leaves, tokens, **options), due)


def test_narrow_lists_for_every_token_are_read_as_they_stand(monkeypatch):
    leaves, tokens = problem((3,))[0], torch.tensor([5, -100, 9])
    masks = MaskLists.from_lists([[[7, 5, 2], [1], [9, 0]]]).to("cpu")
    due = results(through_logits, leaves, tokens, masks=masks)
    monkeypatch.setattr(supports, "upload", lambda *_: pytest.fail("it sent a plan to the device"))
    torch.testing.assert_close(results(ours, leaves, tokens, masks=masks), due)


def test_float64_passes_a_numerical_check_of_the_gradients():
    leaves, tokens, kept = problem((6,), torch.float64)
    options = {"masks": MaskLists.from_dense(kept), "soft_cap": 2.0, "logit_scale": 1.5}

    def outputs(*leaves):
        found = ours(*leaves, tokens, entropy=True, top=1, **options)
        return found.chosen, found.entropy, found.top.exp()

    assert torch.autograd.gradcheck(outputs, leaves, fast_mode=True)


def test_lists_may_be_unsorted_repeat_an_id_and_cover_the_padding():
    (hidden, weight, _), tokens = problem((3,))[0], torch.tensor([5, -100, 9])
    clean = MaskLists.from_lists([[[2, 5], range(100)]])
    rough = MaskLists.from_lists([[[5, 2, 5], [1], [*range(99, -1, -1), 7]]])
    assert torch.equal(*(score_hidden(hidden, weight, tokens, masks=m) for m in (clean, rough)))


@pytest.mark.parametrize("backend", ["portable", "cpu"])
def test_autocast_gives_what_it_gives_a_linear_layer(backend):
    leaves, tokens, kept = problem()
    options = {"masks": MaskLists.from_dense(kept), "backend": backend}
    with torch.autocast("cpu", torch.bfloat16):
        (found, gradients), (due, due_gradients) = (
            results(function, leaves, tokens, **options) for function in (ours, through_logits)
        )
    torch.testing.assert_close(found, due)
    assert (found["chosen"] - ours(*leaves, tokens, **options)).abs().max() > 1e-3
    for got, wanted in zip(gradients, due_gradients, strict=True):
        assert got.dtype == torch.float32
        assert (got - wanted).norm() < 1e-2 * wanted.norm()


@pytest.mark.parametrize("function", [ours, through_logits])
@pytest.mark.parametrize("form", [lambda kept: MaskLists.from_dense(kept).to("cpu"), slots])
def test_one_compiled_graph_serves_batches_of_any_size(function, form):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for shape in ((3, 11), (4, 5), (5, 9)):
        leaves, tokens, kept = problem(shape)
        options = {"masks": form(kept), "temperature": 0.7}
        with torch.compiler.set_stance("fail_on_recompile" if shape[0] == 5 else "default"):
            found = results(compiled, leaves, tokens, **options)
        torch.testing.assert_close(
            found, results(function, leaves, tokens, **options), rtol=0, atol=0
        )


def test_lists_that_were_never_moved_compile_with_a_break():
    leaves, tokens, kept = problem()
    compiled, masks = torch.compile(ours, backend="aot_eager"), MaskLists.from_dense(kept)
    assert torch.equal(compiled(*leaves, tokens, masks=masks), ours(*leaves, tokens, masks=masks))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_tied_head_change_nothing(reentrant):
    (_, weight, bias), tokens, kept = problem()
    masks, gradients = MaskLists.from_dense(kept), []

    def run(function, hidden):
        return function(hidden.tanh(), weight, bias, tokens, masks=masks)

    for wrapped in (
        lambda x: checkpoint(run, ours, x, use_reentrant=reentrant),
        lambda x: run(through_logits, x),
    ):
        wrapped(F.embedding(tokens.clamp(min=0), weight)).sum().backward()
        gradients.append(weight.grad)
        weight.grad = None
    torch.testing.assert_close(*gradients)


class Sizes(TorchDispatchMode):
    """Notes the size of each tensor that is made."""

    def __init__(self, *given):
        super().__init__()
        self.given, self.made = {x.untyped_storage().data_ptr() for x in given}, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and out.untyped_storage().data_ptr() not in self.given:
            self.made.add(out.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_what_is_frozen_leaves_the_other_gradients_as_they_were(frozen):
    leaves, tokens, kept = problem()
    masks = MaskLists.from_dense(kept)
    due = list(results(ours, leaves, tokens, masks=masks)[1])
    del due[frozen]
    leaves[frozen] = leaves[frozen].detach()
    assert all(map(torch.equal, results(ours, leaves, tokens, masks=masks)[1], due))


def test_nothing_is_as_large_as_a_frozen_head_or_the_logits(monkeypatch):
    monkeypatch.setattr(sources, "_TILE_BYTES", 2**14)
    hidden, weight = torch.randn(64, WIDTH, requires_grad=True), torch.randn(2000, WIDTH)
    masks = MaskLists.from_lists([[None, [0, 1]] * 32])
    with Sizes(hidden, weight) as sizes:
        score_hidden(hidden, weight, torch.zeros(64).long(), masks=masks).sum().backward()
    assert max(sizes.made) <= 2**14 < weight.nbytes


@pytest.mark.parametrize(
    ("others", "wide"),
    [([], 0), ([range(200)] * 4, 0), ([range(200)] * 5, 5), ([range(200), None], 2)],
)
def test_a_thin_tail_of_long_lists_does_not_bring_in_the_whole_head(others, wide):
    lists = [[0, 1], *others]
    hidden, weight = torch.randn(len(lists), WIDTH), torch.randn(VOCAB, WIDTH)
    with FlopCounterMode(display=False) as counter:
        tokens = torch.zeros(len(lists)).long()
        score_hidden(hidden, weight, tokens, masks=MaskLists.from_lists([lists]))
    assert counter.get_total_flops() == 2 * wide * weight.numel()


def test_no_tokens_and_nothing_but_padding_give_zeros():
    (hidden, weight, bias), tokens, _ = problem()
    for rows, ids in ((hidden[:0], tokens[:0]), (hidden * nan, torch.full_like(tokens, -1))):
        found, gradients = results(ours, [rows, weight, bias], ids, masks=MaskLists.from_lists([]))
        assert found["top_ids"].eq(-1).all()
        assert not any(
            x.any() for x in (found["chosen"], found["entropy"], found["rank"], *gradients)
        )


def test_shapes_alone_are_served():
    leaves, tokens, _ = problem()
    leaves = [x.detach().to("meta").requires_grad_() for x in leaves]
    found, gradients = results(ours, leaves, tokens.to("meta"))
    assert found["top"].shape == (3, 11, 3)
    assert [x.shape for x in gradients] == [x.shape for x in leaves]


def test_a_samplers_forced_backend_need_not_serve_the_trainers_device(monkeypatch):
    monkeypatch.setenv("TOKENDRAW_BACKEND", "gaudi")
    assert score(torch.zeros(1, 1), torch.tensor([0])).tolist() == [0]


def test_a_backend_scores_from_its_registration_until_its_removal(monkeypatch):
    monkeypatch.setenv("TOKENDRAW_BACKEND", "acme")
    calls, arguments = [], (torch.zeros(1, 1), torch.tensor([0]))
    portable = tokendraw.select_backend("cpu", backend="portable")

    class Plugin:
        @tokendraw.hookimpl
        def tokendraw_backends(self):
            return [
                replace(
                    portable, name="acme", scoring=lambda: calls.append(1) or portable.scoring()
                )
            ]

    score(*arguments)
    tokendraw.register(plugin := Plugin())
    try:
        score(*arguments)
    finally:
        tokendraw.unregister(plugin)
    score(*arguments)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": torch.zeros(4)}, "hidden must be"),
        ({"weight": torch.zeros(4, 3)}, r"it must be \[vocabulary, 4\]"),
        ({"weight": torch.nn.Linear(4, 3)}, "such as lm_head.weight"),
        ({"weight": torch.zeros(3, 4).half()}, "convert one, or use autocast"),
        ({"weight": torch.zeros(3, 4, device="meta")}, "weight is on meta"),
        ({"bias": torch.zeros(4)}, r"bias must be .* \[3\]"),
        ({"tokens": torch.tensor([0])}, r"these hidden states need \[2\]"),
        ({"vocab_size": 4}, "vocab_size=4"),
        ({"logit_scale": 0}, "logit_scale=0"),
        ({"soft_cap": -1}, "soft_cap=-1"),
        ({"top": 1025}, "top=1025"),
        ({"named": torch.zeros(3, 1).long()}, "named has shape .* does not broadcast"),
        ({"named": torch.zeros(1025).long()}, "up to 1024 ids"),
        ({"named": torch.zeros(2)}, "named must be"),
        ({"masks": MaskLists.from_lists([[[0], [3]]])}, "masks hold the id 3"),
        ({"masks": MaskLists.from_lists([[[0]]])}, "masks have 1 lists"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(changes, message):
    fitting = {"hidden": torch.zeros(2, 4), "weight": torch.zeros(3, 4), "tokens": torch.arange(2)}
    with pytest.raises(ValueError, match=message):
        score_hidden(**fitting | changes)


def test_a_head_sharded_over_two_or_three_ranks_gives_what_one_process_does(tmp_path):
    command = [sys.executable, Path(__file__).with_name("sharded_ranks.py")]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen(
            [*command, rank, tmp_path / "store"], env=environment, stdout=subprocess.PIPE
        )
        for rank in "012"
    ]
    try:
        printed = [rank.communicate(timeout=400)[0].decode().splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert printed == [["3 ranks agree"], *[["3 ranks agree", "2 ranks agree"]] * 2]
