import io
import sys
import threading

import pytest

from tokendraw.interface import notice


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed(monkeypatch, stream, patience, compiles):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(notice, "_PATIENCE", patience)
    monkeypatch.setattr(notice, "_told", {})
    monkeypatch.setattr(notice, "_waited", {})
    for _ in range(compiles):
        with notice.compiling("acme"):
            timers = [one for one in threading.enumerate() if isinstance(one, threading.Timer)]
            for timer in timers * (patience == 0):
                timer.join()
    return stream.getvalue().splitlines()


def test_slow_compiles_are_told_in_one_line(monkeypatch):
    (line,) = printed(monkeypatch, Terminal(), patience=0, compiles=3)
    assert "compiling the acme kernels" in line


@pytest.mark.parametrize(("stream", "patience"), [(Terminal, 1000), (io.StringIO, 0)])
def test_a_quick_compile_says_nothing_and_a_log_gets_nothing(monkeypatch, stream, patience):
    assert printed(monkeypatch, stream(), patience, compiles=3) == []
