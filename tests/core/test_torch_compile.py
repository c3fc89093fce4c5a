"""`fullgraph=True` turns any graph break into an error."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tokendraw

LOGITS = torch.linspace(0, -2, 500).expand(3, -1).contiguous()


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def draw(logits, seed, step, temperature=0.8):
    settings = {"temperature": temperature, "top_k": 400, "top_p": 0.9}
    settings["logprobs"] = None  # an option that is off must not break the graph
    return tokendraw.sample(logits, seed=seed, step=step, **settings).tokens


@pytest.mark.parametrize(
    ("arguments", "graphs"),
    [
        (lambda n: (LOGITS, torch.arange(3), torch.tensor(n), torch.tensor(1 + n / 8)), 1),
        # The compiler takes a Python number or a size for a constant until it first changes.
        (lambda n: (LOGITS, 2**64 - 1, n), 2),
        (lambda n: (LOGITS, 1, 0, 1 + n / 8), 2),
        (lambda n: (LOGITS, -n * 3**30, 5), 2),
        (lambda n: (LOGITS, [1, -2, 2**63], [n, n + 10, n + 20]), 2),
        (lambda n: (LOGITS[:1].repeat(n, 1), 1, torch.arange(n)), 2),
    ],
    ids=["tensors", "step", "temperature", "seed", "lists", "rows"],
)
def test_a_loop_gives_the_eager_tokens_without_recompiling(counter, arguments, graphs):
    compiled = torch.compile(draw, fullgraph=True, backend=counter)
    for n in range(2, 8):
        assert torch.equal(compiled(*arguments(n)), draw(*arguments(n)))
    assert counter.frame_count <= graphs


def test_unseeded_calls_in_one_graph_are_not_merged_and_follow_manual_seed(counter):
    @torch.compile(fullgraph=True, backend=counter)
    def twice(logits):
        return torch.stack([tokendraw.sample(logits).tokens, tokendraw.sample(logits).tokens])

    logits = LOGITS.clone().requires_grad_()
    torch.manual_seed(0)
    first, second = twice(logits), twice(logits)
    torch.manual_seed(0)
    assert twice(logits).tolist() == first.tolist() != second.tolist()
    assert not torch.equal(first[0], first[1])


def test_a_failed_row_still_raises(counter):
    compiled = torch.compile(draw, fullgraph=True, backend=counter)
    with pytest.raises(tokendraw.SamplingError, match="NAN"):
        compiled(torch.full_like(LOGITS, math.nan), 1, 0)


def test_optional_features_run_outside_the_graph(counter):
    def biased(logits):
        return tokendraw.sample(logits, temperature=0, logit_bias={7: 9}, backend="reference")

    assert torch.compile(biased, backend=counter)(LOGITS).tokens.tolist() == [7, 7, 7]
