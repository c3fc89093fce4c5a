"""The CUDA screen by itself: its bounds, how little it rescores, and top-p's rounds."""

import ast
from pathlib import Path

import pytest
import torch

import tokendraw
from tokendraw.interface.gate import pass_batch
from tokendraw.interface.head import Projection
from tokendraw.interface.quantised import QuantisedHead
from tokendraw.testing import heads
from tokendraw.testing.conformance import test_head as suite
from tokendraw.testing.subject import Subject

pytest.importorskip("triton")
pytestmark = pytest.mark.cuda

VOCAB = 1000


class Bench:
    """Fills logits with the screen, and leaves the draws to the reference."""

    def __init__(self, backend, weight, rows=8, **options):
        self.device = backend.device
        self.weight = weight.to(self.device)
        self.config = tokendraw.SamplerConfig(vocab_size=VOCAB, max_requests=rows, **options)
        projection = Projection(
            weight=self.weight, bias=None, scale=1.0, soft_cap=None, dtype=torch.float32
        )
        self.screen = backend.record.screen(projection, self.config, rows)
        self.screen.refresh()
        self.table = tokendraw.RequestTable(self.config, self.device, backend="portable")
        self.reference = tokendraw.create_sampler(self.device, self.config, backend="reference")

    def add(self, prompt=(1,), **settings):
        return self.table.add(tokendraw.SamplingParams(**{"seed": 0, **settings}), prompt)

    def fill(self, hidden, batch):
        """Checks the tokens, and returns which logits are exact."""
        hidden = hidden.to(self.device)
        self.logits = torch.empty(len(hidden), 1024, device=self.device)[:, :VOCAB]
        self.screen.fill(hidden, pass_batch(batch)[0], self.logits)
        exact = hidden @ self.weight.T
        found, due = (self.reference.sample(x, batch) for x in (self.logits, exact))
        assert (found.tokens.tolist(), found.status.tolist()) == (
            due.tokens.tolist(),
            due.status.tolist(),
        )
        return self.logits == exact


def test_the_bounds_are_their_twins_and_a_padding_row_rescores_nothing(backend):
    weight, hidden = heads.outliers(VOCAB, 200, 3)
    hidden[1, 7] = torch.nan
    bench = Bench(backend, weight, features=["bias"])
    assert not bench.fill(hidden, bench.table.batch([-1] * 3)).any()
    copy = QuantisedHead(bench.weight, VOCAB)
    copy.refresh()
    lower, upper = copy.intervals(hidden.to(backend.device))
    estimate = lower.lerp(upper, (1 - 9 / 200**0.5) / 2).where(lower.isfinite(), lower)
    found, due = (bench.screen._lower[:3, :VOCAB], bench.logits), (estimate, upper)
    torch.testing.assert_close(found, due, rtol=1e-5, atol=1e-3)


def test_few_tokens_are_rescored_under_edits_and_drafts(backend):
    weight, hidden = heads.ordinary(VOCAB, 72, 4)
    logits = hidden[:1] @ weight.T
    likeliest, rarest = logits[0].topk(30).indices.tolist(), int(logits.argmin())
    bench = Bench(backend, weight, features=["penalties", "bias", "constraints", "speculation"])
    slots = [
        bench.add(likeliest[:9], temperature=0, presence_penalty=50, repetition_penalty=9),
        bench.add(banned_token_ids=likeliest, top_k=3, logit_bias={rarest: 60}),
        bench.add(banned_token_ids=likeliest, min_p=0.3),
    ]
    drafts = torch.tensor([[likeliest[9]]] * 3, device=backend.device)
    batch = bench.table.batch(slots, drafts=drafts, draft_counts=[1, 0, 0])
    exact = bench.fill(hidden[:1].repeat(4, 1), batch)
    assert exact[[0, 1, 2], [*likeliest[9:11], rarest]].all() and not exact[:2, likeliest[:9]].any()
    assert exact.sum(1).max() < VOCAB / 10


@pytest.mark.parametrize(("gap", "rounds"), [(0.3, 1), (-0.3, 1), (0.01, 2), (-3e-3, 2), (0, 3)])
def test_top_p_rescores_more_as_its_cut_nears_the_winner(backend, gap, rounds):
    weight, hidden = heads.ordinary(VOCAB, 72, 1)
    weight = weight[(weight @ hidden[0]).argsort(descending=True)]  # as a tokenizer's ids are
    logits, bench = hidden @ weight.T, Bench(backend, weight)
    probabilities = (logits[0].double() / 2).softmax(0)
    draws = tokendraw.sample(
        logits.expand(50, -1), temperature=2, seed=range(50), step=1, backend="reference"
    )
    ahead = [float(probabilities[logits[0] > logits[0, t]].sum()) for t in draws.tokens]
    seed = min(range(50), key=lambda seed: abs(ahead[seed] - 0.5))
    slot = bench.add(temperature=2, top_p=ahead[seed] * (1 + gap), seed=seed)
    exact = bench.fill(hidden, bench.table.batch([slot]))
    assert 1 + bench.screen._findings.pending[0] + exact.all() == rounds


def test_losers_of_a_race_are_dropped_and_a_winner_of_top_p_leads(backend):
    weight, hidden = heads.ordinary(VOCAB, 72, 1)
    bench, logits = Bench(backend, weight, features=["penalties"]), weight @ hidden[0]
    penalised = {"prompt": logits.topk(50).indices.tolist(), "repetition_penalty": 1.5, "seed": 2}
    batch = bench.table.batch([bench.add(**penalised), bench.add(**penalised, top_p=0.9)])
    bench.fill(hidden.expand(2, -1), batch)
    racing, nucleus = bench.logits.cpu()
    assert racing.isneginf().any() and nucleus.isfinite().all()
    winner = bench.reference.sample(bench.logits, batch).tokens[1].item()
    assert (nucleus > logits + 20).nonzero().tolist() == [[winner]]


def test_the_kernels_compile_for_a_gpu(backend, fresh_python):
    assert len(fresh_python(Path(__file__).with_name("compile_screen.py")).split()) == 6


def test_all_that_the_kernels_import_is_in_their_cache_key(backend):
    from tokendraw.backends.cuda.head.variants import sources
    from tokendraw.backends.cuda.runtime import fingerprint

    hashed = {*sources(), *fingerprint.sources()}
    for path in (path for path in sources() if path.parent.name == "kernels"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                source = path.parents[node.level - 1].joinpath(*node.module.split("."))
                modules = [source / a.name for a in node.names] if source.is_dir() else [source]
                assert {module.with_suffix(".py") for module in modules} <= hashed


def test_a_screen_that_keeps_failing_is_skipped_until_a_trial_or_other_settings(backend):
    weight, hidden = heads.ordinary(VOCAB, 72, 1)
    bench = Bench(backend, weight)
    greedy, other = bench.add(temperature=0), bench.add(top_k=2)

    def is_dense(states, slot=greedy):
        return bench.fill(states, bench.table.batch([slot])).all()

    assert all(is_dense(hidden * 0) for _ in range(5))  # all logits tie
    assert is_dense(hidden)
    bench.screen._findings.backoff[1] = 1  # the last call to skip
    assert not is_dense(hidden)
    assert is_dense(hidden * 0) and is_dense(hidden)
    assert not is_dense(hidden, other)


@pytest.mark.parametrize(
    ("vocab_size", "width", "dtype"),
    [(151_936, 136, torch.bfloat16), (4099, 5000, torch.float16)],
)
def test_a_head_of_a_real_height_or_width(backend, vocab_size, width, dtype):
    if backend.emulated:
        pytest.skip("this is too slow for the interpreter")
    weight, hidden = (t.to(backend.device, dtype) for t in heads.ordinary(vocab_size, width, 40))
    subject = Subject(backend)
    sampler = subject.create(vocab_size, max_requests=40, dtypes=[dtype])
    suite._compare(subject, suite._create(subject, weight, sampler.config), sampler, hidden)


def test_a_weight_may_move_to_where_the_kernels_cannot_read_it(backend):
    weight, hidden = heads.ordinary(VOCAB, 72, 1)
    bench = Bench(backend, weight)
    shifted = torch.cat([bench.weight.new_zeros(1), bench.weight.flatten()])
    bench.weight.data = shifted[1:].view_as(weight)
    assert bench.fill(hidden, bench.table.batch([bench.add()])).all()


@pytest.mark.parametrize(
    ("features", "token", "rows"), [((), 9, 1), ((), 777, 8), (("bias",), 777, 1)]
)
def test_a_low_estimate_that_is_too_high_is_caught(backend, features, token, rows):
    weight, hidden = heads.ordinary(VOCAB, 200, 1)
    weight[token] = weight[(weight @ hidden[0]).argmax()] / 2
    bench = Bench(backend, weight, features=features)
    bench.screen._copy.scales[token] *= 4
    batch = bench.table.batch([-1] * (rows - 1) + [bench.add(temperature=0)])
    assert bench.fill(hidden.expand(rows, -1), batch).all()


def test_a_large_batch_pools_its_tokens(backend):
    rows = 17  # whose product has the tokens across
    weight, hidden = heads.ordinary(VOCAB, 200, rows)
    bench = Bench(backend, weight, rows)
    kinds = {"top_k": 3}, {"min_p": 0.2}, {"top_p": 0.5}
    slots = [bench.add(**kind) for kind in kinds] + [-1] * (rows - 4) + [bench.add(top_k=2)]
    assert bench.fill(hidden, bench.table.batch(slots)).sum(1).max() < VOCAB / 2
    assert bench.screen._findings.pool[0] >= 6
