"""Seeds for requests that bring none, from torch's generators so that `manual_seed` rules them."""

import torch
from torch import Tensor


def fresh_seed_words(rows: int, device: str | torch.device) -> Tensor:
    """int32 [rows, 2], drawn on the device so that each replay of a graph draws anew."""
    return torch.randint(-(2**31), 2**31 - 1, (rows, 2), dtype=torch.int32, device=device)


class FreshSeeds:
    """Draws what `fresh_seed_words(1, "cpu")` would, with no new tensor each time."""

    @torch.inference_mode(False)
    def __init__(self) -> None:
        self._words = torch.empty(2, dtype=torch.int32, device="cpu")

    def draw(self) -> list[int]:
        return self._words.random_(-(2**31), 2**31 - 1).tolist()
