import pytest

from tokendraw import SamplerConfig
from tokendraw.interface.errors import BackendError
from tokendraw.interface.orders import ORDERS

pytest.importorskip("triton")

from tokendraw.backends.cuda.runtime.variants import variants


def test_only_a_stage_with_no_code_is_an_error(monkeypatch):
    for order in ORDERS:
        assert variants(SamplerConfig(vocab_size=9, order=order))
    monkeypatch.setitem(ORDERS, "new", (*ORDERS["vllm"], "top_a"))
    with pytest.raises(BackendError, match="cuda has no code for top_a"):
        variants(SamplerConfig(vocab_size=9, order="new"))
