"""What a head refuses, and what it takes as people write it."""

import copy
import pickle

import pytest
import torch

import tokendraw
from tokendraw.interface.quantised import QuantisedHead

CONFIG = tokendraw.SamplerConfig(vocab_size=50, max_requests=4, dtypes=[torch.bfloat16])
BATCH = tokendraw.Batch(slots=torch.arange(2), steps=torch.arange(2), seed=torch.arange(2))


class Recorded:
    """A screen that rescores nothing, for a backend that is `portable` otherwise."""

    def __init__(self, projection, config, rows):
        self.max_rows, self.projection, self.calls = rows or 2, projection, []
        Recorded.latest = self

    def fill(self, hidden, batch, logits):
        self.calls.append("fill")
        logits.zero_()

    def is_stale(self):
        return False

    def refresh(self):
        self.calls.append("refresh")


@pytest.fixture
def vendor():
    portable = tokendraw.select_backend("cpu", backend="portable")

    class Plugin:
        @tokendraw.hookimpl
        def tokendraw_backends(self):
            same = ("device_types", "priority", "probe", "create", "features")
            fields = {name: getattr(portable, name) for name in same}
            return [tokendraw.Backend(name="vendor", screen=Recorded, **fields)]

    tokendraw.register(plugin := Plugin())
    yield "vendor"
    tokendraw.unregister(plugin)


def create(weight=None, config=CONFIG, backend="portable", **options):
    weight = torch.linspace(-1, 1, 400).sin().view(50, 8) if weight is None else weight
    return tokendraw.create_head(weight, config, backend=backend, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.nn.Linear(8, 50)}, "weight must be a tensor"),
        ({"weight": torch.zeros(8, 50)}, r"\[tokens, width\], with at least vocab_size=50"),
        ({"weight": torch.zeros(50, 0)}, "weight has shape"),
        ({"weight": torch.zeros(50, 8, dtype=torch.int8)}, "weight has dtype torch.int8"),
        ({"weight": torch.zeros(50, 8, device="meta")}, "meta"),
        ({"weight": torch.zeros(50, 8).half()}, "logits have dtype torch.float16; the config"),
        ({"config": 50}, "config must be a SamplerConfig"),
        ({"bias": torch.zeros(49)}, "bias has shape"),
        ({"scale": 0}, "scale=0 must be"),
        ({"soft_cap": float("nan")}, "soft_cap=nan must be"),
        ({"dtype": torch.bfloat16}, "must be the weight's or torch.float32"),
        ({"screened_rows": -1}, "screened_rows=-1"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        create(**arguments)


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        (torch.zeros(2, 1, 8), r"hidden\[:, -1\]"),
        (torch.zeros(2, 9), r"not \[rows, 8\]"),
        (torch.zeros(2, 8).bfloat16(), "but the weight has torch.float32"),
        (torch.zeros(5, 8), "more than max_rows=4"),
        (torch.zeros(1, 8), "batch has 2 rows"),
        ([[0.0] * 8] * 2, "hidden must be a tensor"),
    ],
)
def test_a_bad_call_is_refused_before_the_screen_sees_it(vendor, hidden, message):
    head = create(backend=vendor)
    with pytest.raises(ValueError, match=message):
        head.sample(hidden, BATCH)
    with pytest.raises(ValueError, match="needs the feature 'speculation'"):
        head.verify(torch.zeros(2, 8), BATCH)
    assert Recorded.latest.calls == ["refresh"]


def test_what_needs_every_logit_takes_the_plain_route(vendor):
    def screened(features=(), weight=None, **options):
        config = tokendraw.SamplerConfig(vocab_size=50, features=features)
        return create(weight, config, vendor, **options).screened_rows

    assert (screened(), screened(["penalties", "grammar"], screened_rows=7)) == (2, 7)
    assert [screened([name]) for name in ("logprobs", "masks", "filters")] == [0, 0, 0]
    assert screened(screened_rows=0) == screened(weight=torch.zeros(8, 50).T) == 0

    config = tokendraw.SamplerConfig(vocab_size=50, features=["processors"])
    head, table = create(None, config, vendor), tokendraw.RequestTable(config, "cpu")
    plain = [table.add(tokendraw.SamplingParams(), [1]) for _ in range(3)]
    processed = table.add(tokendraw.SamplingParams(logits_processor=lambda ids, x: x), [1])
    for slots, fills in ((plain, 0), ([processed], 0), (plain[:2], 1)):
        head.sample(torch.ones(len(slots), 8), table.batch(slots))
        assert Recorded.latest.calls.count("fill") == fills


def test_a_parameter_that_moves_is_followed_and_one_that_changes_form_is_refused(vendor):
    layer = torch.nn.Linear(8, 50)
    head, hidden = create(layer.weight, backend=vendor, bias=layer.bias), torch.ones(2, 8)
    layer.weight.data = torch.ones(50, 8)
    with pytest.warns(tokendraw.BackendWarning, match="call refresh"):
        head.sample(hidden, BATCH)
    assert Recorded.latest.calls == ["refresh", "refresh", "fill"]
    torch.testing.assert_close(head.logits(hidden), layer(hidden))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight has had its storage freed"):
        head.sample(hidden, BATCH)
    layer.weight.data = torch.ones(50, 8).bfloat16()
    with pytest.raises(ValueError, match="create a new head"):
        head.sample(hidden, BATCH)


def test_a_head_works_in_any_mode_and_survives_copying():
    hidden = torch.linspace(-3, 3, 16).view(2, 8)
    due = create().sample(hidden, BATCH).tokens.tolist()
    with torch.inference_mode():
        head = create()
        assert head.sample(hidden, BATCH).tokens.tolist() == due
    for other in (head, copy.copy(head), copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert other.sample(hidden.clone().requires_grad_(), BATCH).tokens.tolist() == due
    with torch.autocast("cpu"):
        assert head.sample(hidden, BATCH).tokens.tolist() == due
    compiled = torch.compile(lambda h: head.sample(h * 1, BATCH).tokens, backend="eager")
    assert compiled(hidden).tolist() == due


def test_the_copy_does_not_depend_on_modes_or_defaults():
    weight = torch.randn(50, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    due = QuantisedHead(weight, 50)
    due.refresh()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            found = QuantisedHead(weight, 50)
            found.refresh()
    finally:
        torch.set_default_dtype(torch.float32)
    found.refresh()
    assert torch.equal(found.radii, due.radii) and torch.equal(found.codes, due.codes)
