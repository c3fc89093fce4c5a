import pytest


@pytest.fixture(autouse=True)
def _no_forced_backend(monkeypatch):
    monkeypatch.delenv("TOKENDRAW_BACKEND", raising=False)
