from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

from tokendraw.backends.gaudi.emulation import Emulation


class Card:
    """A real card, or the emulation. Device work goes inside `with card.scope:`."""

    def __init__(self, target, mode):
        self.backend, self.device = target.name, torch.device(target.device)
        self.scope = Emulation(mode) if target.emulated else nullcontext()

    def graphs(self):
        if isinstance(self.scope, Emulation):
            return len(self.scope.graphs)
        metrics = import_module("habana_frameworks.torch.hpu.metrics")
        return dict(metrics.metric_global("graph_compilation").stats())["TotalNumber"]


@pytest.fixture(params=["eager", "lazy"])
def card(backend, request):
    if not backend.emulated and request.param != "eager":
        pytest.skip("a card has one mode a process; set it with PT_HPU_LAZY_MODE")
    return Card(backend, request.param)


@pytest.fixture
def lazy_card(backend):
    """For slow tests. Lazy mode has all of eager mode's rules, and tells more graphs apart."""
    return Card(backend, "lazy")
