"""The noise as the manual states it, in plain integers, against the definition in torch ops."""

import math

import pytest
import torch

from tokendraw.interface import noise
from tokendraw.testing import oracle

WORD = 2**32


def mix(i, a, b):
    x = (i * 0x9E3779B1 + a) % WORD
    x = (x ^ x >> 16) * 0x21F0AAAD % WORD
    return (x ^ x >> 15 ^ b) * 0x735A2D97 % WORD


def exp(x):
    return -math.log1p(-(x + 0.5) / WORD)


def token_noise(token, k0, k1, k2, k3):
    group, lane = divmod(token, 64)
    floor, leader = exp(mix(2 * group, k2, k3)) / 64, mix(2 * group + 1, k2, k3) >> 26
    return floor if lane == leader else floor + exp(mix(token, k0, k1))


@pytest.mark.parametrize("purpose", noise.Purpose)
@pytest.mark.parametrize(("low", "high", "step", "index"), [(0,) * 4, (WORD - 1, 7, 2**31 - 1, 3)])
def test_the_noise_follows_its_formulas(low, high, step, index, purpose):
    keys = [int(word[0]) for word in oracle.philox([step, index, purpose, 0], [low, high])]
    due = [token_noise(token, *keys) for token in range(130)]
    words = noise.noise_keys(*(torch.tensor([[w]]) for w in (low, high, step, index)), purpose)
    assert noise.token_noise(words, 130, torch.float64)[0].tolist() == pytest.approx(due, rel=1e-9)
