"""The answers that the suite takes as known."""

import numpy as np
import pytest

from tokendraw.testing import extremes, golden, oracle

FULL = 2**32 - 1


# The known answers of Philox4x32-10, from the Random123 library by its authors.
@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([FULL] * 4, [FULL] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_its_known_answers(counter, key, words):
    assert np.concatenate(oracle.philox(counter, key)).tolist() == words


def test_the_extreme_seeds_reach_both_ends_of_both_hashes():
    for (seed, token), word in ((extremes.LOWEST_FLOOR, 0), (extremes.HIGHEST_FLOOR, FULL)):
        _, _, k2, k3 = oracle.keys(seed)
        assert oracle.mix(token // 64 * 2, k2, k3) == word
        assert oracle.mix(token // 64 * 2 + 1, k2, k3) >> 26 == token % 64
    for (seed, token), word in ((extremes.LOWEST_HASH, 0), (extremes.HIGHEST_HASH, FULL)):
        k0, k1, k2, k3 = oracle.keys(seed)
        assert oracle.mix(token, k0, k1) == word
        assert oracle.mix(token // 64 * 2 + 1, k2, k3) >> 26 != token % 64
    ends = oracle.exponential(np.array([0, FULL], np.uint32))
    assert ends == pytest.approx([1.164e-10, 22.874], rel=1e-3)


@pytest.mark.parametrize("case", golden.CASES)
def test_a_golden_token_follows_from_the_oracle_and_is_no_near_tie(case):
    logits, settings = golden.logits_of(case).float().numpy(), dict(case["settings"])
    if settings.get("temperature") == 0:
        assert logits.argmax() == case["token"]
        return
    keys = oracle.keys(case["seed"], case["step"], settings.pop("sample_index", 0))
    noise = oracle.noise(np.arange(len(logits)), keys)
    for shift in (-3e-4, 0, 3e-4):
        moved = {name: settings[name] + shift for name in ("top_p", "min_p") if name in settings}
        race = oracle.probabilities(logits, **settings | moved) / noise
        assert np.flatnonzero(race > race.max() * 0.999).tolist() == [case["token"]]
