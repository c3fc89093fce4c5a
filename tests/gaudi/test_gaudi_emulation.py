"""Each check of the emulation can fail."""

import pytest
import torch

from tokendraw.backends.gaudi.emulation import Emulation, EmulationError, Rule

pytestmark = pytest.mark.emulated

FLOATS = torch.zeros(2, 64)
LARGE = torch.full((4,), 2**30, dtype=torch.int32)
INDEX = torch.zeros(4, dtype=torch.int64)
BREACHES = {
    "unlisted operation": (Rule.OPERATION, lambda: FLOATS.cummax(1)),
    "float64": (Rule.OPERATION, lambda: FLOATS.double()),
    "uint32": (Rule.OPERATION, lambda: LARGE.view(torch.uint32)),
    "integer scatter_add": (Rule.OPERATION, lambda: LARGE.scatter_add(0, INDEX, LARGE)),
    "long stable sort": (Rule.OPERATION, lambda: FLOATS.sort(stable=True)),
    "tensor indexing": (Rule.OPERATION, lambda: FLOATS[INDEX]),
    "NaN literal": (Rule.OPERATION, lambda: FLOATS + float("nan")),
    "product": (Rule.OVERFLOW, lambda: LARGE * 2),
    "sum in place": (Rule.OVERFLOW, lambda: LARGE.clone().add_(LARGE)),
    "reduction": (Rule.OVERFLOW, lambda: LARGE.sum(dtype=torch.int32)),
    "running sum": (Rule.OVERFLOW, lambda: LARGE.cumsum(0, dtype=torch.int32)),
    "cast": (Rule.OVERFLOW, lambda: (LARGE.long() * 2).int()),
    "wide constant": (Rule.OVERFLOW, lambda: INDEX & 0xFFFFFFFF),
    "long shift": (Rule.OVERFLOW, lambda: INDEX >> 32),
    "item": (Rule.HOST_READ, lambda: LARGE[0].item()),
    "branch": (Rule.HOST_READ, lambda: bool(LARGE.any())),
    "tolist": (Rule.HOST_READ, lambda: LARGE.tolist()),
    "numpy": (Rule.HOST_READ, lambda: LARGE.numpy()),
    "copy to the host": (Rule.HOST_READ, lambda: LARGE.to("cpu")),
    "read of an upload": (Rule.HOST_READ, lambda: upload().tolist()),
    "nonzero": (Rule.DYNAMIC_SHAPE, lambda: FLOATS.nonzero()),
    "boolean index": (Rule.DYNAMIC_SHAPE, lambda: FLOATS[FLOATS > 0]),
    "generator": (Rule.GENERATOR, lambda: FLOATS.clone().exponential_(generator=torch.Generator())),
}


def upload():
    return torch.ones(2, device="cpu").to(torch.device("cpu"))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", BREACHES)
def test_a_breach_is_caught_by_its_rule(name, inference):
    rule, breach = BREACHES[name]
    with pytest.raises(EmulationError) as caught, torch.inference_mode(inference), Emulation():
        breach()
    assert caught.value.rule is rule
    with Emulation(allow=[rule]):
        breach()


def test_a_call_that_passed_excuses_neither_other_values_nor_an_equal_scalar():
    with Emulation():
        LARGE * 1, torch.ones_like(LARGE) * 2
        for breach in (lambda: LARGE * True, lambda: LARGE * 2):
            with pytest.raises(EmulationError):
                breach()


def test_int64_has_32_bits_in_lazy_mode_alone():
    with Emulation("eager"):
        wide = LARGE.long() * 4
    for use in (lambda: LARGE.long() * 4, lambda: wide == 0):
        with pytest.raises(EmulationError, match="32 bits"), Emulation("lazy"):
            use()


def test_host_work_is_neither_checked_nor_counted():
    with Emulation("lazy") as emulation:
        assert (torch.tensor([2**40], device="cpu") * 2).double().tolist() == [2**41]
    assert not emulation.operations


@pytest.mark.parametrize(
    "winner",
    [
        lambda x: x.argmax(),
        lambda x: x.argmax(0),
        lambda x: x.max(0).indices,
        lambda x: x.topk(2).indices[0],
        lambda x: x.sort(descending=True).indices[0],
        lambda x: x.index_copy(0, INDEX[:3], torch.arange(1.0, 4.0))[0],
        lambda x: x.scatter(0, INDEX[:3], torch.arange(1.0, 4.0))[0],
    ],
)
def test_ties_and_duplicate_writes_fall_every_way(winner):
    values = torch.tensor([0.0, 1.0, 1.0, 1.0])
    with Emulation():
        winners = [winner(values) for _ in range(40)]
    assert set(map(int, winners)) == {1, 2, 3}


@pytest.mark.parametrize(("mode", "each"), [("eager", 2), ("lazy", 1)])
def test_a_new_shape_or_scalar_is_a_new_graph_and_new_data_is_not(mode, each):
    emulation, counts = Emulation(mode), []
    for values, scalar in ((FLOATS, 2), (FLOATS + 1, 2), (FLOATS[:1], 2), (FLOATS, 3)):
        with emulation:
            values * scalar + scalar
        counts.append(len(emulation.graphs))
    assert counts == [each, each, 2 * each, 3 * each]
