from dataclasses import replace

import pytest

import tokendraw


@pytest.mark.parametrize("reason", [None, "no card is fitted"])
def test_an_available_triton_backend_comes_with_the_command_to_check_it(cli, monkeypatch, reason):
    (triton,) = (backend for backend in tokendraw.list_backends() if backend.name == "triton")
    with monkeypatch.context() as patch:
        patch.setattr(tokendraw, "list_backends", lambda: [replace(triton, probe=lambda _: reason)])
        out = cli("backends")[1]
    assert ("run: tokendraw check triton" in out) == (reason is None)
