import os

import torch

# Triton reads this as it is imported. Without a GPU, its interpreter stands in for one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
