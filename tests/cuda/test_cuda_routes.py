"""Each route is shown to run, and to give the reference's result; so is each that stands in."""

import pytest
import torch

from tokendraw import RequestTable, SamplerConfig, SamplingParams, Watermark
from tokendraw.interface.tensors import concrete_device
from tokendraw.testing import recipes
from tokendraw.testing.judge import Judge

pytest.importorskip("triton")

from tokendraw.backends.cuda.kernels.base.routes import SHORTCUTS, Route
from tokendraw.backends.cuda.tracing import RoutedSampler

ON_GPU = torch.cuda.is_available()
BACKEND, DEVICE = ("cuda", "cuda") if ON_GPU else ("cuda-emulated", "cpu")
VOCAB, SEEDS = (151_936, 16) if ON_GPU else (8_192, 2)

ROWS = {
    "model": lambda: recipes.model_like(1, VOCAB)[0],
    "one likely": lambda: recipes.row(dict.fromkeys(range(900), 0.0) | {77: 20.0}, VOCAB),
    # Every winner's group holds the whole mass, so the summaries cannot place it.
    "one group": lambda: recipes.row({token: -token / 64 for token in range(64)}, VOCAB),
    "flat": lambda: torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)) / 4,
    "ties": lambda: recipes.row(dict.fromkeys(range(0, 2_000, 2), 1.0), VOCAB),
}
EDITS = {"features": ("penalties", "bias", "logprobs")}
PENALTY = {"presence_penalty": 1.5, "logit_bias": {3: 2.0}, "logprobs": 2}

# A route, and a row, settings and a config that take it.
CASES = {
    Route.ARGMAX: ("model", {"temperature": 0}, {}),
    Route.RACE: ("model", {"min_p": 0.01}, {}),
    Route.SHORTLIST: ("model", {"top_k": 20, "top_p": 0.9}, {}),
    Route.SUMMARIES: ("one likely", {"top_p": 0.9}, {}),
    Route.NUCLEUS: ("one group", {"top_p": 0.5}, {}),
    Route.DENSE: ("flat", {"top_p": 0.9}, {}),
    Route.PIVOTS: ("flat", {"top_k": 500, "top_p": 0.5}, {}),
    Route.SUPPORT: ("model", {"typical_p": 0.8}, {"features": ["filters"]}),
    Route.REJECTION: ("model", {"top_p": 0.9}, {"features": ["rejection"]}),
    Route.LATE_EDITS: ("model", {"top_k": 20, **PENALTY}, EDITS),
    Route.SCANNED_EDITS: ("model", PENALTY, EDITS),
    Route.WATERMARK: ("model", {}, {"watermark": Watermark(key=1, deduplicate_contexts="none")}),
}


def config_for(route):
    sizes = {"max_requests": SEEDS, "max_history": 64, "max_drafts": 1}
    return SamplerConfig(vocab_size=VOCAB, dtypes=[torch.bfloat16], **sizes, **CASES[route][2])


def routes_taken(route, closed=0, row=None):
    """By any of the case's rows, which must all be the reference's."""
    (name, settings, _), config = CASES[route], config_for(route)
    sampler = RoutedSampler(concrete_device(DEVICE), config, closed)
    table, row = RequestTable(config, DEVICE, backend=BACKEND), ROWS[row or name]()
    likely = row.topk(8).indices
    params = [SamplingParams(seed=seed, **settings) for seed in range(SEEDS)]
    slots = [table.add(own, [1], likely.tolist()) for own in params]
    if route == Route.REJECTION:
        batch = table.batch(slots, drafts=likely[1].repeat(SEEDS, 1).to(DEVICE))
        logits = row.to(DEVICE, torch.bfloat16).repeat(2 * SEEDS, 1)
        proposal = logits[:SEEDS, None] / 2
        result = sampler.verify(logits, batch, draft_logits=proposal)
    else:
        batch, proposal = table.batch(slots), None
        logits = row.to(DEVICE, torch.bfloat16).repeat(SEEDS, 1)
        result = sampler.sample(logits, batch)
    assert Judge(config, logits, batch, proposal).faults(result) == {}
    taken = Route(0)
    for own in sampler.routes(len(logits)):
        taken |= own
    return taken


@pytest.mark.parametrize("route", Route, ids=lambda route: route.name)
def test_each_route_runs_and_gives_the_references_result(route):
    assert route in routes_taken(route)


@pytest.mark.parametrize("route", [r for r in Route if r in SHORTCUTS], ids=lambda r: r.name)
def test_with_a_shortcut_closed_other_routes_give_the_same(route):
    taken = routes_taken(route, closed=route)
    assert taken and route not in taken


def test_with_every_shortcut_closed_a_filtered_row_gets_its_exact_support():
    assert routes_taken(Route.SHORTLIST, closed=SHORTCUTS) == Route.SUPPORT | Route.RACE


@pytest.mark.parametrize("route", [Route.ARGMAX, Route.RACE, Route.SHORTLIST, Route.LATE_EDITS])
def test_the_usual_requests_take_one_route_alone(route):
    assert routes_taken(route) == route


def test_a_shortlist_that_overflows_leaves_its_row_to_the_race():
    assert routes_taken(Route.SHORTLIST, row="ties") & ~Route.SUMMARIES == Route.RACE | Route.PIVOTS


def test_a_route_that_nothing_stands_in_for_cannot_be_closed():
    with pytest.raises(ValueError, match=r"RACE.* is no shortcut"):
        routes_taken(Route.RACE, closed=Route.RACE)
