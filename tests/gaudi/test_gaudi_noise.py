import pytest
import torch

from tokendraw import BackendError
from tokendraw.backends.gaudi import noise, words
from tokendraw.backends.gaudi.runtime import Runtime
from tokendraw.backends.gaudi.startup import check_known_answers
from tokendraw.interface import noise as definition

EDGES = [0, 1, -1, 0x7FFF, 0x8000, 0xFFFF, 0x10000, -0x10000, 2**31 - 1, -(2**31)]


def bits(seed):
    dice = torch.Generator().manual_seed(seed)
    drawn = torch.randint(-(2**31), 2**31, (246,), generator=dice)
    return torch.cat([torch.tensor(EDGES), drawn]).int()


def unsigned(tensor):
    return tensor.cpu().long() & definition.WORD


@pytest.mark.gaudi
@pytest.mark.parametrize("constant", [1, 0x7FFF7FFF, 0x7FFF8000, 0x80008000, 0xFFFFFFFF])
def test_products_are_exact_and_never_overflow(card, constant):
    values = bits(0).to(card.device)
    with card.scope:
        word = words.split(values)
        found = [words.multiply(word, constant), *words.multiply_wide(word, words.digits(constant))]
        found = [words.join(part) for part in found]
    due = [value * constant for value in unsigned(values).tolist()]
    low, high = [value % 2**32 for value in due], [value >> 32 for value in due]
    assert [unsigned(part).tolist() for part in found] == [low, low, high]


@pytest.mark.gaudi
def test_the_bits_and_the_noise_are_those_of_every_backend(card):
    columns = [bits(seed)[:, None] for seed in range(4)]
    on_card = [column.to(card.device) for column in (*columns, bits(4) & 0xFFFFF)]
    with card.scope:
        keys = noise.noise_keys(*on_card[:4])
        a, b = words.split(keys[:, :1]), words.split(keys[:, 1:2])
        hashes, values = words.join(noise.mix(on_card[4], a, b)), noise.token_noise(keys, 130)
    due = definition.noise_keys(*columns)
    assert torch.equal(unsigned(keys), torch.cat(due, 1))
    assert torch.equal(unsigned(hashes), definition.mix(unsigned(on_card[4]), *due[:2]))
    exact = definition.token_noise(due, 130, torch.float64)
    torch.testing.assert_close(values.cpu().double(), exact, rtol=1e-5, atol=0)


class FaultyDevice(torch.overrides.TorchFunctionMode):
    def __init__(self, name, fault):
        super().__init__()
        self.name, self.fault = name, fault

    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        return self.fault(output) if func.__name__.strip("_") == self.name else output


@pytest.mark.parametrize(
    ("name", "fault", "named"),
    [
        ("mul", lambda product: product.float().to(product.dtype), "Philox keys"),
        ("or", lambda merged: merged | 1, "token hashes"),
        ("log", lambda logarithm: logarithm.bfloat16().float(), "exponentials"),
    ],
)
def test_start_up_refuses_a_device_with_wrong_answers(name, fault, named):
    with pytest.raises(BackendError, match=named), FaultyDevice(name, fault):
        check_known_answers(Runtime(), torch.device("cpu"))
