import os

# Threads that spin while they wait make the tests several times slower on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

# Triton reads this as it is imported. Without a GPU, its interpreter stands in for one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
