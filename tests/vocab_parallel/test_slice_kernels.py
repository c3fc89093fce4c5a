"""Each backend's slice operations against the torch ones, on a slice in the middle of a row."""

import math

import pytest
import torch

from tokendraw import (
    RequestTable,
    SamplerConfig,
    SampleResult,
    SamplingParams,
    Watermark,
    select_backend,
)
from tokendraw.backends.portable.slices import TorchSlice
from tokendraw.interface.features import EXTENSIONS
from tokendraw.interface.keys import (
    HAS_NAN,
    IS_INVALID,
    LAST_FINITE,
    NOTHING,
    ids_of,
    is_inside,
    logits_of,
    to_keys,
)
from tokendraw.interface.orders import Stage
from tokendraw.interface.slices import DIGITS, Search, Total
from tokendraw.testing.engine import grammar_mask

TRITON = ("cuda", "cuda") if torch.cuda.is_available() else ("cuda-emulated", "cpu")
EDGES = [-math.inf, -3.4028234663852886e38, -1.5, -1e-45, 0.0, 1e-45, 1.5, 3e38, math.inf]
VOCAB, WIDTH = 1003, 400
FEATURES = ["penalties", "bias", "constraints", "grammar", "forcing", "dry", "filters", "entropy"]
FEATURES += EXTENSIONS
SETUPS = {  # first id, dtype, rounds, options
    "aligned": (136, torch.bfloat16, 2, {"watermark": Watermark(key=7), "features": ["logprobs"]}),
    "edited": (131, torch.float32, 4, {"features": FEATURES}),
}


def test_keys_keep_the_order_and_give_logits_and_ids_back():
    logits, ids = torch.tensor(EDGES).repeat_interleave(2), torch.tensor([9, 0] * len(EDGES))
    keys = to_keys(logits, ids)
    assert (keys[1:] > keys[:-1]).all() and keys[1] == NOTHING < LAST_FINITE < keys[2]
    assert keys[-1] < HAS_NAN < IS_INVALID
    assert torch.equal(logits_of(keys), logits) and torch.equal(ids_of(keys), ids)
    assert to_keys(torch.tensor(-0.0), 0) == to_keys(torch.tensor(0.0), 0)


def inputs(config, start, dtype, device):
    """A smooth row, one of negative ties, and one that is forced next door or has a NaN."""
    logits = 2 * torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0))
    logits[1], logits[2, 5] = logits[1].round() - 20, math.nan
    table, edited = RequestTable(config, device), "bias" in config.features
    edits = {"logit_bias": {start - 1: 50, start + 1: 3}, "presence_penalty": 1} if edited else {}
    edits |= {"logprobs": 5, "logprob_token_ids": range(start - 1, start + 15)}
    params = SamplingParams(temperature=1.5, top_k=50, top_p=0.8, min_p=0.01, seed=1, **edits)
    slots = [table.add(params, [1, 2], range(start - 9, start + 99)) for _ in logits]
    forced = {"forced_tokens": torch.tensor([-1, -1, start - 1], device=device)} if edited else {}
    return logits.to(device, dtype), table.batch(slots, **forced)


def exercise(operations, config, start, rounds, logits, batch):
    """What every operation gives, with windows as the slice's tokens that are in them."""
    device, filters = logits.device, "filters" in config.features
    operations.scan(logits, batch)
    own, every = operations.likeliest(60), operations.likeliest(WIDTH)
    keys, found = every[:, 1:], {"likeliest": (own, every)}
    first_rank = torch.full_like(own, NOTHING).index_fill(1, own.new_zeros(1), 99)  # seeds alone
    support = operations.join(torch.stack([first_rank, own]), own.new_empty(3, dtype=torch.int32))
    found["join"] = support.listed, support.status, support.toss
    window = support.window.clone()
    operations.narrow(support, [Stage.TOP_K, Stage.TOP_P, Stage.MIN_P])
    found["narrow"] = is_inside(keys, support.window)

    typical = torch.tensor([[-1.3, 0.5]] * 3, device=device)
    for stage in (Stage.TOP_K, Stage.TOP_P, *[Stage.TYPICAL_P] * filters):
        bins = own.new_empty(3, DIGITS, dtype=torch.int32 if stage == Stage.TOP_K else torch.int64)
        given = typical if stage == Stage.TYPICAL_P else None
        search = Search(stage, rounds, window, given, bins, *own.new_empty(2, 3, 2))
        for done in range(rounds + 1):
            operations.tally(search, done)
        if stage == Stage.TYPICAL_P:
            window[:2] = search.edges[:2]
        else:
            operations.cut_ties(
                search, torch.ones_like(search.edges)[None] * (stage == Stage.TOP_P)
            )
        found[stage.name] = is_inside(keys, window)
    winners = operations.race(window)
    scores = logits_of(winners)
    found["race"] = ids_of(winners), scores / scores[0]  # their unit is the backend's own
    if filters:
        totals = operations.weigh(window, typical[:, 1:].contiguous(), thorough=True)
        found["weigh"] = totals.view(torch.float64)[:, : Total.LAST], totals[:, Total.LAST]
        ids = torch.tensor([-1, *range(start - 3, start + WIDTH + 3, 7), start + 1, 0, 0, 0, 0])
        found["keys_of"] = operations.keys_of(ids.to(device, torch.int32).repeat(3, 1))[:2]
    result = SampleResult.empty(3, device, config)
    result.tokens.copy_(ids_of(winners))
    result.status.copy_(support.status)
    operations.report(operations.describe(result, window)[None], result)
    found["logprobs"] = [part for part in vars(result.logprobs).values() if part is not None]
    return found


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(("backend", "device"), [("cpu", "cpu"), TRITON])
def test_the_kernels_give_what_torch_does(backend, device, setup):
    if backend != "cpu":
        pytest.importorskip("triton")
    start, dtype, rounds, options = SETUPS[setup]
    config = SamplerConfig(
        vocab_size=VOCAB, max_requests=3, max_history=200, logprobs_mode="processed", **options
    )
    results = []
    for create, place in (
        (select_backend(device, backend=backend).slices, device),
        (TorchSlice, "cpu"),
    ):
        logits, batch = inputs(config, start, dtype, place)
        operations = create(logits.device, config, start, start + WIDTH)
        results.append(exercise(operations, config, start, rounds, logits, batch))
    found, due = results
    assert due["TOP_K"].sum(1).tolist() == [50, 50, 0]
    assert 0 < due["TOP_P"][1].sum() < 50
    for name in due:
        exact = name in ("likeliest", "join", "keys_of")
        tolerance = {"rtol": 1e-5 * (not exact), "atol": 1e-5 * (not exact)}
        torch.testing.assert_close(
            {name: found[name]}, {name: due[name]}, check_device=False, equal_nan=True, **tolerance
        )


@pytest.mark.parametrize(("backend", "device"), [("cpu", "cpu"), TRITON, ("portable", "cpu")])
def test_a_slice_knows_what_a_grammar_leaves_elsewhere_and_skips_placeholders(backend, device):
    config = SamplerConfig(vocab_size=VOCAB, max_requests=3, max_history=200, features=FEATURES)
    table, create = RequestTable(config, device), select_backend(device, backend=backend).slices
    params = SamplingParams(min_tokens=5, stop_token_ids=[140], no_repeat_ngram_size=2, seed=0)
    slots = [table.add(params, [VOCAB, 141, VOCAB]) for _ in range(3)]
    masks = torch.stack([grammar_mask(ids, VOCAB) for ids in ([140], [140, 7], [140, 141])])
    operations = (create or TorchSlice)(table.device, config, 131, 131 + WIDTH)
    logits = torch.zeros(3, WIDTH, device=device)
    operations.scan(logits, table.batch(slots, grammar_mask=masks.to(device)))
    first = operations.likeliest(1)[:, 1].tolist()
    assert first == [to_keys(torch.zeros(()), 140), NOTHING, to_keys(torch.zeros(()), 141)]
