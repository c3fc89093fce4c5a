"""Each route through the scan and the resolver gives the reference's tokens."""

import math

import pytest
import torch

import tokendraw
from tokendraw.backends.cpu.kernels.records import SHORTLIST
from tokendraw.interface.noise import noise_keys, token_noise

INF = math.inf
TINY = 2.0**-149
VOCAB = 64 * 64 + 64 + 7  # a second block of groups, and a partial group

FILTERS = {
    "greedy": {"temperature": 0},
    "none": {},
    "min-p": {"min_p": 0.2},
    "min-p at 1": {"min_p": 1},
    "small top-k": {"top_k": 5},
    "small top-k, and top-p": {"top_k": 50, "top_p": 0.6},
    "small top-k cut short by min-p": {"top_k": 64, "min_p": 0.6, "top_p": 0.9},
    "top-k over the group count": {"top_k": 1500},
    "top-k cut short by min-p": {"top_k": 1500, "min_p": 0.6},
    "top-p, mostly accepted": {"top_p": 0.95},
    "top-p, drawn again": {"top_p": 0.2},
    "top-p, searched for": {"top_p": 0.002},
    "all": {"top_k": 900, "top_p": 0.5, "min_p": 1e-3},
}
SHAPES = {
    "peaked": lambda normal: normal * 4,
    "flat": lambda normal: normal * 0.05,
    "negative": lambda normal: normal - 40,
    "tie runs": lambda normal: normal.round(),
    "signed zeros": lambda normal: normal * 0,
    "mostly masked": lambda normal: normal.masked_fill(normal < 2, -INF),
    "infinite": lambda normal: normal.masked_fill(normal > 1, INF),
}

pytestmark = pytest.mark.usefixtures("one_thread")


def normal(rows, vocab):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(vocab))


def assert_matches_reference(logits, **settings):
    ours, due = (
        tokendraw.sample(
            logits, seed=range(len(logits)), step=3, backend=backend, check=False, **settings
        )
        for backend in ("cpu", "reference")
    )
    assert ours.status.tolist() == due.status.tolist(), settings
    assert ours.tokens.tolist() == due.tokens.tolist(), settings


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("filters", FILTERS)
def test_each_search_matches_the_reference(shape, filters):
    assert_matches_reference(SHAPES[shape](normal(32, VOCAB)), **FILTERS[filters])


@pytest.mark.parametrize(
    ("centre", "spread", "temperature"),
    [
        (0, 3 * TINY, TINY),
        (0, 1e-38, 1e-38),
        (1e-18, 1e-20, 1e-20),
        (0.5, 1e-7, TINY),
        (-7, 1e-6, TINY),
        (3e38, 1e31, 1e-30),
        (3e38, 1e32, 1e32),
        (0, 2e38, 3e38),
        (0, 2e38, 1),
        (0, 1, 3e38),
    ],
)
def test_weights_hold_at_the_ends_of_float32(centre, spread, temperature):
    logits = (centre + normal(32, 300).double() * spread).clamp(-3.4e38, 3.4e38).float()
    for filters in ({}, {"top_p": 0.4}, {"top_k": 40, "top_p": 0.7}, {"min_p": 0.3}):
        assert_matches_reference(logits, temperature=temperature, **filters)


@pytest.mark.parametrize("vocab", [1, 2, 63, 64, 65, 4095, 4096, 4097])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_partial_groups_and_strides_read_only_their_own_logits(vocab, dtype):
    storage = torch.full((2, 17, 2 * vocab + 1), math.nan, dtype=dtype)
    values = (normal(16, vocab) - 9).to(dtype)
    layouts = (
        storage[0, 1:, 1 : vocab + 1].copy_(values),
        storage[1, 1:, 1::2].copy_(values),
        values.t().contiguous().t(),
        values[:1].expand(16, -1),
        values[:, :1].expand(-1, vocab),
    )
    for logits in layouts:
        assert_matches_reference(logits, top_k=30, top_p=0.8)


@pytest.mark.parametrize("candidates", [SHORTLIST - 1, SHORTLIST, SHORTLIST + 1])
def test_ties_fall_alike_in_a_shortlist_that_is_full_and_past_it(candidates):
    ranks = normal(32, VOCAB).argsort(1)
    logits = (ranks < 9).float().masked_fill(ranks >= candidates, -INF)
    for filters in ({"top_k": 20}, {"top_k": SHORTLIST - 1}, {"top_k": 300, "top_p": 0.5}):
        assert_matches_reference(logits, **filters)


def test_the_search_ends_when_subnormals_are_flushed_to_zero():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        for shape in ("tie runs", "signed zeros"):
            for filters in ({"top_k": 150}, {"top_k": 150, "top_p": 0.9}):
                assert_matches_reference(SHAPES[shape](normal(32, 300)), **filters)
    finally:
        torch.set_flush_denormal(False)


def test_a_lazily_negated_view_is_read_with_its_signs():
    logits = torch.complex(normal(8, 100), normal(8, 100)).conj().imag
    assert logits.is_neg()
    assert_matches_reference(logits, temperature=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_word_is_read_as_its_float32_value(dtype):
    words = torch.arange(-(2**15), 2**15).to(torch.int16)
    logits = torch.stack([words, words.roll(1)], 1).view(dtype)
    # At a temperature of one gap between the neighbours, any misreading shifts the odds.
    gap = logits.float().diff().abs()[:, 0].nan_to_num(1, 1).clamp(min=TINY)
    settings = {"temperature": gap, "seed": torch.arange(2**16), "step": 0, "check": False}
    narrow, wide = (
        tokendraw.sample(x, backend="cpu", **settings) for x in (logits, logits.float())
    )
    assert torch.equal(narrow.status == tokendraw.Status.NAN, logits.isnan().any(1))
    assert torch.equal(narrow.status, wide.status)
    assert torch.equal(narrow.tokens, wide.tokens)


@pytest.mark.parametrize(
    "filters", [{"top_p": 0.99}, {"top_p": 1e-5}, {"top_k": 50_000, "top_p": 0.9999}]
)
def test_the_largest_vocabulary_of_equal_logits_overflows_no_mass(filters):
    assert_matches_reference(torch.zeros(2, 2**20), **filters)


def test_logits_that_defeat_every_redraw_reach_the_exact_search():
    seeds, zero = torch.arange(16)[:, None], torch.zeros(16, 1, dtype=torch.int64)
    noise = token_noise(noise_keys(seeds, zero, zero + 3, zero), VOCAB, torch.float64)
    # The lowest logit left always wins, so each redraw removes a single token or tie run.
    logits = (noise.log() / 2).float()
    for filters in ({"top_p": 0.5}, {"top_p": 0.9, "top_k": 3000}):
        assert_matches_reference(logits, **filters)
        assert_matches_reference(logits.bfloat16(), **filters)


@pytest.mark.parametrize("gap", [1, 0.557, 1.443, 2.0])
@pytest.mark.parametrize("min_p", [0, 0.2])
def test_the_estimate_never_misjudges_a_winner_near_the_limit(gap, min_p):
    # Gaps in log2 at which the crude exponential is exact, and at which it is furthest off.
    logits = normal(96, VOCAB).round().clamp(-2, 1) * gap * math.log(2)
    winners = tokendraw.sample(logits, min_p=min_p, seed=range(96), step=3).tokens[:, None]
    weights, own = (logits.double() - logits.max()).exp(), logits.gather(1, winners)
    weights = weights * (weights >= min_p)
    ahead = (logits > own) | ((logits == own) & (torch.arange(VOCAB) < winners))
    shares = (weights * ahead).sum(1) / weights.sum(1)
    offsets = torch.tensor([-2e-2, -3e-3, -1e-4, 1e-4, 3e-3, 2e-2]).repeat(16)
    assert_matches_reference(logits, min_p=min_p, top_p=(shares + offsets).clamp(0, 1).float())
