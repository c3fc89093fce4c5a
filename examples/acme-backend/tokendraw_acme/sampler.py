import numpy as np
import torch

from tokendraw.backends.portable import Chunk, PortableSampler


class AcmeSampler(PortableSampler):
    def pick(self, scores: torch.Tensor, chunk: Chunk) -> torch.Tensor:
        # The contract wants the lowest id among equal scores, and NumPy's argmax gives it.
        return torch.from_numpy(np.argmax(scores.numpy(), axis=1))
