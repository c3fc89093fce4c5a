import pytest
import torch

_NATIVE_GPU = ("cuda", "cuda") if torch.cuda.is_available() else ("cuda-emulated", "cpu")
_TARGETS = [*((name, "cpu") for name in ("cpu", "portable", "reference", "gaudi-emulated"))]


@pytest.fixture(params=[*_TARGETS, _NATIVE_GPU], ids=lambda target: target[0])
def target(request):
    """A backend's name and its device."""
    if request.param is _NATIVE_GPU:
        pytest.importorskip("triton")
    return request.param
