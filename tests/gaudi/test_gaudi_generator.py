import copy
import pickle

import pytest
import torch

from tokendraw.backends.gaudi import SeededGenerator


@pytest.mark.parametrize("seed", [0, 42, -1, -(2**63), 2**64 - 1])
def test_it_is_a_cpu_generator_with_the_requests_seed(seed):
    generator, plain = SeededGenerator(seed), torch.Generator().manual_seed(seed)
    assert generator.device.type == "cpu"
    assert (generator.initial_seed(), generator.step) == (seed % 2**64, 0)
    assert torch.equal(torch.rand(4, generator=generator), torch.rand(4, generator=plain))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda generator: pickle.loads(pickle.dumps(generator)),
        lambda generator: SeededGenerator(0).set_state(generator.get_state()),
        SeededGenerator.clone_state,
    ],
)
def test_a_duplicate_has_the_seed_step_and_stream_and_goes_its_own_way(duplicate):
    original = SeededGenerator(2**63 + 5, step=70_000)
    torch.rand(3, generator=original)
    twin = duplicate(original)
    assert (type(twin), twin.initial_seed(), twin.step) == (SeededGenerator, 2**63 + 5, 70_000)
    assert torch.equal(torch.rand(4, generator=twin), torch.rand(4, generator=original))
    twin.rewind()
    assert (twin.step, original.step) == (69_999, 70_000)


def test_four_offset_units_are_a_step():
    generator = SeededGenerator(1, step=3)
    generator.set_offset(generator.get_offset() - 4)
    assert (generator.step, generator.get_offset()) == (2, 8)


def test_reseeding_starts_at_step_zero():
    generator = SeededGenerator(1, step=3).manual_seed(9)
    assert (generator.initial_seed(), generator.step) == (9, 0)


@pytest.mark.parametrize(
    ("misuse", "named"),
    [
        (lambda: SeededGenerator(2**64), "seed"),
        (lambda: SeededGenerator(1.5), "seed"),
        (lambda: SeededGenerator(1, step=-1), "step"),
        (lambda: SeededGenerator(1).rewind(), "step 0"),
        (lambda: SeededGenerator(1).set_offset(6), "multiple of 4"),
        (lambda: SeededGenerator(1).set_state(torch.Generator().get_state()), "with its step"),
    ],
)
def test_misuse_is_refused(misuse, named):
    with pytest.raises(ValueError, match=named):
        misuse()
