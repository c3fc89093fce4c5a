"""The CPU's screen gives the same tokens on whichever threads it runs, and backs off."""

import sys

import pytest
import torch

import tokendraw
from tokendraw.backends.cpu.head import team
from tokendraw.interface.quantised import SKIPS
from tokendraw.testing import heads

VOCAB, WIDTH = 2**15, 256


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_share_the_pass_over_the_copy(monkeypatch, request, openmp):
    if not openmp:
        monkeypatch.setattr(team, "_parallel", lambda: None)
    elif sys.platform == "linux":
        monkeypatch.delattr(team, "workers")
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(3)
    weight = torch.randn(VOCAB, WIDTH, generator=torch.Generator().manual_seed(0))
    config = tokendraw.SamplerConfig(vocab_size=VOCAB, max_requests=4, dtypes=[])
    head, table = tokendraw.create_head(weight, config), tokendraw.RequestTable(config, "cpu")
    batch = table.batch([table.add(tokendraw.SamplingParams(temperature=0)) for _ in range(4)])
    for tokens in torch.arange(0, VOCAB, 511)[:64].view(
        -1, 4
    ):  # spread over all that threads claim
        assert torch.equal(head.sample(weight[tokens], batch).tokens, tokens)
        assert head._screen.job.rescored < 100


def test_a_screen_that_keeps_failing_is_skipped_until_a_trial_or_other_settings():
    weight, hidden = heads.ordinary(VOCAB, WIDTH, 1)
    config = tokendraw.SamplerConfig(vocab_size=VOCAB, max_requests=2, dtypes=[])
    head, table = tokendraw.create_head(weight, config), tokendraw.RequestTable(config, "cpu")
    usual, other = (table.add(tokendraw.SamplingParams(top_k=k)) for k in (2, 3))

    def is_plain(states, slot=usual):
        head.sample(states, table.batch([slot]))
        return head._screen.job.rescored == VOCAB

    assert all(is_plain(hidden * torch.nan) for _ in range(5))
    assert [is_plain(hidden) for _ in range(SKIPS + 1)] == [True] * SKIPS + [False]
    assert is_plain(hidden * torch.nan) and is_plain(hidden)
    assert not is_plain(hidden, other)
