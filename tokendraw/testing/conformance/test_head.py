"""A head gives the tokens that its backend's sampler gives on all of its logits."""

import warnings

import pytest
import torch

from ... import BackendWarning, Head, SampleResult, create_head
from ...interface.quantised import SWEEP
from .. import heads
from ..compilers import compilations
from ..engine import Engine
from ..recipes import MEDIUM, SMALL
from ..traffic import Traffic

pytestmark = pytest.mark.tokendraw_capability("heads")

_MOST_ROWS = 40
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_KINDS = [
    {"temperature": 0},
    {"temperature": 0.01},
    {"top_p": 0.9},
    {"temperature": 0.7, "top_k": 5, "top_p": 0.9},
    {"temperature": 2.0, "min_p": 0.1},
    {"temperature": 1.5},
    {"temperature": 2.0, "top_p": 0.53},
    {"temperature": 3.0, "top_p": 0.9, "min_p": 0.05},
    {"temperature": 3.0, "top_k": 150},
    {"temperature": 2.0, "top_k": 90, "top_p": 0.53, "min_p": 0.3},
    {"temperature": 1e-6, "top_p": 0.97},
    {"temperature": 1e30, "min_p": 1.0},
]


def _create(subject, weight, config, **options):
    rows = min(_MOST_ROWS, config.max_rows)
    return create_head(weight, config, screened_rows=rows, backend=subject.name, **options)


def _place(subject, *tensors):
    return (tensor.to(subject.device, subject.model_dtype) for tensor in tensors)


def _batch(subject, kinds, salt=0):
    settings = {name: [kind.get(name, off) for kind in kinds] for name, off in _DEFAULTS.items()}
    return subject.batch(len(kinds), step=salt, **settings)


def _expect_same(found, due, case=None):
    __tracebackhide__ = True
    outcomes = [(result.tokens.tolist(), result.status.tolist()) for result in (found, due)]
    assert outcomes[0] == outcomes[1], f"got {outcomes[0]}; due: {outcomes[1]}, for {case}"


def _compare(subject, head, sampler, hidden, first=2):
    """One row that needs every token could hide a fault in the rest, so most batches are alike."""
    __tracebackhide__ = True
    assert isinstance(head, Head)
    calls = [(hidden, [_KINDS[(first + row) % len(_KINDS)] for row in range(len(hidden))])]
    if head.screened_rows and not subject.target.emulated:
        for rows in (1, 3, 12, 20, len(hidden)):
            calls += [(hidden.roll(n, 0)[:rows], [kind] * rows) for n, kind in enumerate(_KINDS)]
    for salt, (states, kinds) in enumerate(calls):
        batch = _batch(subject, kinds, salt)
        _expect_same(head.sample(states, batch), sampler.sample(head.logits(states), batch), kinds)


@pytest.mark.parametrize("recipe", heads.RECIPES)
def test_a_hard_head_gives_the_tokens_of_its_logits(subject, recipe):
    vocab_size, rows = subject.size((MEDIUM, _MOST_ROWS), emulated=(SMALL, 2))
    weight, hidden = _place(subject, *heads.RECIPES[recipe](vocab_size, 72, rows))
    sampler, first = subject.sampler(vocab_size), 2 * list(heads.RECIPES).index(recipe)
    _compare(subject, _create(subject, weight, sampler.config), sampler, hidden, first)


@pytest.mark.parametrize(
    ("vocab_size", "tokens", "width", "options"),
    [
        (1, 1, 1, {}),
        (SMALL, 130, 259, {"dtype": torch.float32, "scale": 0.75}),
        (MEDIUM, MEDIUM, 5, {"soft_cap": 8.0}),
    ],
)
def test_a_head_has_any_shape_a_bias_a_scale_and_a_cap(subject, vocab_size, tokens, width, options):
    vocab_size = subject.size(vocab_size, emulated=min(vocab_size, SMALL))
    weight, hidden = heads.ordinary(tokens, width, subject.size(_MOST_ROWS, emulated=2))
    bias = weight[:, 0].flip(0) * 4
    due = (hidden.double() @ weight.double().T + bias) * options.get("scale", 1)
    if cap := options.get("soft_cap"):
        due = cap * torch.tanh(due / cap)
    weight, hidden, bias = _place(subject, weight, hidden.T.contiguous().T, bias)
    sampler = subject.sampler(vocab_size)
    head = _create(subject, weight, sampler.config, bias=bias, **options)
    logits = head.logits(hidden)
    assert logits.dtype == options.get("dtype", weight.dtype)
    precision = torch.finfo(logits.dtype).eps * (4 if cap else 0.5)
    torch.testing.assert_close(logits.cpu().double(), due, rtol=precision, atol=1e-6)
    _compare(subject, head, sampler, hidden)


@pytest.mark.parametrize("order", ["transformers", "llama.cpp", ("top_p", "top_k")])
def test_a_head_follows_the_order_of_filters(subject, order):
    if subject.target.emulated or subject.target.record.screen is None:
        pytest.skip("only a screen could get the order wrong, and an emulation is too slow for it")
    engine = Engine(subject, "speculation", features=(), order=order, needs=["orders"])
    weight, hidden = _place(subject, *heads.ordinary(engine.config.vocab_size, 72, _MOST_ROWS))
    _compare(subject, _create(subject, weight, engine.config), engine.sampler, hidden)


@pytest.mark.parametrize("setup", ["edits", "speculation", "everything"])
def test_a_head_has_every_feature(subject, setup):
    if subject.target.emulated and setup == "everything":
        pytest.skip("this takes the plain route, and is slow in an emulation")
    engine = Engine(subject, setup)
    config, traffic = engine.config, Traffic(engine.config, seed=6)
    weight, states = heads.ordinary(config.vocab_size, 72, 64)
    weight[traffic.favourites, 0], states[:, 0] = 8, 1.5
    weight, states = _place(subject, weight, states)
    head = _create(subject, weight, config)
    for turn in range(subject.size(60 if head.screened_rows else 2, emulated=1)):
        slots = [engine.add(**traffic.request()) for _ in range(2 - turn % 2)]
        options, call = {}, "sample"
        if engine.has("speculation") and turn % 3 == 0:
            options["drafts"], call = traffic.drafts(len(slots))[0][:, :1].clone(), "verify"
        rows = len(slots) * (1 + len(options))
        batch, hidden = engine.batch(slots, **options, **traffic.by_row(rows)), states[turn:][:rows]
        due = getattr(engine.sampler, call)(head.logits(hidden), batch)
        _expect_same(getattr(head, call)(hidden, batch), due, f"turn {turn}")
        engine.remove(slots)


def test_a_changed_weight_is_never_read_through_a_stale_copy(subject):
    weight, hidden = _place(subject, *heads.ordinary(SMALL, 72, 1))
    head = _create(subject, weight, subject.sampler(SMALL).config)
    batch, winning = subject.batch(1, temperature=0), hidden[0].sign()

    def draw(warns):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", BackendWarning)
            token = head.sample(hidden, batch).tokens.item()
        assert any("refresh" in str(w.message) for w in caught) == (
            warns and head.screened_rows > 0
        )
        return token

    weight[5] = winning
    assert draw(warns=True) == 5
    weight.data[9] = 2 * winning  # torch counts no version for this
    assert draw(warns=False) == 9
    assert draw(warns=True) == 9
    weight.data[2] = 4 * winning
    head.refresh()
    assert draw(warns=False) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_to_one_bit_of_one_weight_is_found(subject, dtype):
    if subject.target.record.screen is None:
        pytest.skip("only a screen has a copy")
    vocab_size = subject.size(MEDIUM, emulated=SMALL)
    weight, hidden = (t.to(subject.device, dtype) for t in heads.ordinary(vocab_size, 72, 1))
    head = _create(subject, weight, subject.create(vocab_size, dtypes=[dtype]).config)
    batch, bits = subject.batch(1, temperature=0), weight.data.view(torch.uint8)

    def draw(calls):
        for _ in range(calls):
            head.sample(hidden, batch).tokens.item()

    with warnings.catch_warnings():
        warnings.simplefilter("error", BackendWarning)
        draw(subject.size(SWEEP, emulated=1))  # with no false alarm
    for token, byte in subject.size([(0, 99), (MEDIUM - 1, 0), (1500, -1)], emulated=[(2, -1)]):
        bits[token, byte] ^= 128 if byte < 0 else 1
        with pytest.warns(BackendWarning, match="refresh"):
            draw(subject.size(SWEEP, emulated=1) + 1)


def test_a_warm_head_compiles_nothing_and_can_be_captured(subject):
    if subject.target.emulated or subject.target.record.screen is None:
        pytest.skip("this is for a screen on its own hardware")
    weight, states = _place(subject, *heads.ordinary(MEDIUM, 72, 48))
    config = subject.create(MEDIUM, max_requests=48, dtypes=[subject.model_dtype]).config
    head = _create(subject, weight, config)
    head.warmup()
    with compilations() as compiled:
        for rows in (0, 1, 9, 17, 33, 48):
            batch = subject.batch(rows, slots=[0] * rows, top_p=[0.9])
            head.sample(states[:rows], batch).check()
    assert not compiled, f"compiled after warm-up: {compiled}"
    if subject.device.type != "cuda":
        return
    hidden, batch = states[:8].clone(), _batch(subject, _KINDS[:8])
    out, graph = SampleResult.empty(8, subject.device), torch.cuda.CUDAGraph()
    with torch.cuda.device(subject.device):
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        head.sample(hidden, batch, out=out)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        with torch.cuda.graph(graph):
            head.sample(hidden, batch, out=out)
        for turn in range(6):
            hidden.copy_(states[8 * turn :][:8])
            weight.copy_(weight.roll(1, 0))
            if turn % 2:
                head.refresh()
            graph.replay()
            _expect_same(out, subject.sampler(MEDIUM).sample(head.logits(hidden), batch), turn)
