"""What only a GPU shows: cuBLAS, autocast, inductor, graphs, and threads that could race."""

import pytest
import torch
import torch.nn.functional as F

from tokendraw import MaskLists, masks_from_logits, score, score_hidden

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]

ROWS, VOCAB, WIDTH = 3000, 50_257, 768


@pytest.fixture(scope="module")
def problem():
    """Common ids, narrow masks and wide ones and none, and some padding."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        leaves = torch.randn(ROWS, WIDTH), torch.randn(VOCAB, WIDTH) / 16, torch.randn(VOCAB)
        shares = torch.tensor([3, 30, 300, 3000, 1e9])[torch.randint(5, (ROWS, 1))]
        kept = torch.rand(ROWS, VOCAB) * torch.arange(1, VOCAB + 1) < shares / 6
        tokens = torch.randint(VOCAB, (ROWS,))
        kept[torch.arange(ROWS), tokens] = True
    tokens[::7], kept[::7] = -100, False
    return leaves, tokens, kept


def ours(hidden, weight, bias, tokens, masks):
    return score_hidden(hidden, weight, tokens, bias=bias, masks=masks, entropy=True)


def through_logits(hidden, weight, bias, tokens, masks):
    return score(F.linear(hidden, weight, bias), tokens, masks=masks, entropy=True)


def results(function, leaves, *arguments):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    found = function(*leaves, *arguments)
    gradients = torch.autograd.grad((found.chosen + found.entropy).sum(), leaves)
    return found.chosen, found.entropy, *gradients


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_what_it_gives_a_linear_layer_and_the_same_bits_again(problem, dtype):
    leaves, tokens, kept = problem
    lists = MaskLists.from_dense(kept).to("cuda")
    assert lists[:5].device == tokens.device
    for masks in (lists, masks_from_logits(kept.log())):
        with torch.autocast("cuda", dtype):
            found, again, due = (
                results(f, leaves, tokens, masks) for f in (ours, ours, through_logits)
            )
        assert all(map(torch.equal, found, again))
        for got, wanted in zip(found, due, strict=True):
            assert (got - wanted).norm() < 1e-2 * wanted.norm()


def test_inductor_changes_no_bit(problem):
    leaves, tokens, kept = problem
    arguments = [leaf.bfloat16() for leaf in leaves], tokens, MaskLists.from_dense(kept).to("cuda")
    found = results(torch.compile(ours, fullgraph=True), *arguments)
    assert all(map(torch.equal, found, results(ours, *arguments)))


def test_a_launch_is_repeated_only_for_tensors_of_the_same_dtype_and_alignment():
    tokens = torch.arange(4, device="cuda")
    for dtype, first in [(torch.bfloat16, 0), (torch.bfloat16, 1), (torch.float16, 0)] * 2:
        logits = torch.randn(4, 4112, device="cuda", dtype=dtype)[:, first : first + 4096]
        due = logits.float().log_softmax(1).diagonal()
        torch.testing.assert_close(score(logits, tokens), due)


def test_score_can_be_captured_in_a_graph():
    logits, tokens = torch.randn(4, 3000, device="cuda"), torch.arange(4, device="cuda")
    masks = masks_from_logits(logits.where(torch.arange(3000, device="cuda") < 9, -torch.inf))
    score(logits, tokens, masks=masks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        found = score(logits, tokens, masks=masks)
    logits.normal_()
    graph.replay()
    assert torch.equal(found, score(logits, tokens, masks=masks))
