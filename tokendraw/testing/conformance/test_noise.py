"""Only tokens are visible, so these tests set each logit to the log of its token's noise.

All scores are then equal, and a token that is nudged up wins only if the noise is right.
"""

import numpy as np
import pytest
import torch

from ... import sample
from .. import oracle, recipes
from ..agreement import NEAR_TIE
from ..extremes import (
    HIGHEST_FLOOR,
    HIGHEST_HASH,
    LOW_FLOOR,
    LOW_HASH_ON_LOW_FLOOR,
    LOWEST_FLOOR,
    LOWEST_HASH,
)
from ..recipes import MEDIUM, SMALL

pytestmark = pytest.mark.tokendraw_capability("noise")

_NUDGE = 2 * NEAR_TIE


def _level_row(tokens, favourite, vocab_size, *counter):
    logits = np.log(oracle.noise(tokens, oracle.keys(*counter))) + _NUDGE * (tokens == favourite)
    return recipes.row(dict(zip(tokens.tolist(), logits, strict=True)), vocab_size)


def _expect_known_noise(subject, seed=(0,), step=(0,), sample_index=(0,)):
    counters = [(s, t, i) for s in seed for t in step for i in sample_index]
    favourites = [(17 * row + 5) % SMALL for row in range(len(counters))]
    rows = [
        _level_row(np.arange(SMALL), favourite, SMALL, *counter)
        for favourite, counter in zip(favourites, counters, strict=True)
    ]
    seed, step, sample_index = zip(*counters, strict=True)
    subject.expect(torch.stack(rows), favourites, seed=seed, step=step, sample_index=sample_index)


def _expect_precise(subject, seed, token):
    """The token beats a rival when it is nudged, and loses when the rival is."""
    pair = np.array([token, MEDIUM - 1])
    rows = [_level_row(pair, favourite, MEDIUM, seed) for favourite in pair]
    subject.expect(torch.stack(rows), pair.tolist(), seed=seed)


def test_every_token_has_its_known_noise(subject):
    vocab_size = subject.size(MEDIUM, emulated=100)
    tokens = np.arange(vocab_size)
    favourites = tokens[:: -subject.size(31, emulated=17)].tolist()
    rows = [_level_row(tokens, token, vocab_size, seed) for seed, token in enumerate(favourites)]
    subject.expect(torch.stack(rows), favourites)


def test_high_token_ids_have_their_known_noise(subject):
    vocab_size = 262_144
    tokens = np.array([0, 32_767, 32_768, 65_535, 65_536, 131_072, 200_001, vocab_size - 1])
    favourites = tokens[-subject.size(8, emulated=1) :].tolist()
    rows = [_level_row(tokens, token, vocab_size, seed) for seed, token in enumerate(favourites)]
    subject.expect(torch.stack(rows), favourites)


def test_all_64_bits_of_the_seed_count_and_no_value_is_special(subject):
    seeds = [0, -1, 2**31, 2**32, 2**53 + 1, 2**63 - 1, -(2**63), 0x0123_4567_89AB_CDEF]
    _expect_known_noise(subject, seed=seeds)


def test_all_31_bits_of_the_step_count(subject):
    _expect_known_noise(subject, step=[1, 2**16, 2**24 + 1, 2**31 - 1])


def test_all_31_bits_of_the_sample_index_count(subject):
    _expect_known_noise(subject, step=[3], sample_index=[1, 2**16, 2**24 + 1, 2**31 - 1])


def test_a_seed_is_taken_modulo_2_to_the_64(subject):
    logits = _level_row(np.arange(SMALL), 40, SMALL, -2).repeat(2, 1).to(subject.device)
    result = sample(logits, seed=[-2, 2**64 - 2], step=0, backend=subject.name)
    assert result.tokens.tolist() == [40, 40]


def test_both_seed_layouts_give_the_same_tokens(subject):
    seeds = [1, -1, 2**31, 2**32 + 2**31 + 7, -(2**63) + 5]
    rows = [_level_row(np.arange(SMALL), 7 * row, SMALL, seed) for row, seed in enumerate(seeds)]
    batch = subject.with_split_seeds(subject.batch(len(seeds), seed=seeds))
    result = subject.sampler(SMALL).sample(torch.stack(rows).to(subject.device), batch)
    assert result.tokens.tolist() == [0, 7, 14, 21, 28]


def test_noise_is_precise_near_zero(subject):
    for seed, token in (LOWEST_FLOOR, LOW_FLOOR, LOWEST_HASH, LOW_HASH_ON_LOW_FLOOR):
        _expect_precise(subject, seed, token)


def test_noise_is_finite_and_precise_at_the_highest_hash(subject):
    for seed, token in (HIGHEST_FLOOR, HIGHEST_HASH):
        _expect_precise(subject, seed, token)


def test_no_hash_lets_a_hopeless_token_win(subject):
    lucky, unlucky = (LOWEST_FLOOR, LOWEST_HASH), (HIGHEST_FLOOR, HIGHEST_HASH)
    rows = [recipes.row({0: 0, token: -1000}, MEDIUM) for _, token in lucky]
    rows += [recipes.row({token: 0, 0: -1000}, MEDIUM) for _, token in unlucky]
    winners = [0, 0, *(token for _, token in unlucky)]
    subject.expect(torch.stack(rows), winners, seed=[seed for seed, _ in lucky + unlucky])


def test_the_rarest_token_wins_when_its_noise_says_so(subject):
    seed, token = LOWEST_FLOOR
    logits = torch.full((MEDIUM,), -30.0)
    logits[0], logits[token] = 0, -20
    subject.expect(logits, token, seed=seed)


def test_unseeded_draws_are_fresh_and_follow_manual_seed(subject):
    logits = torch.zeros(5, SMALL, device=subject.device)

    def draw():
        return sample(logits, backend=subject.name).tokens.tolist()

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first != second
    assert len(set(first)) > 1
