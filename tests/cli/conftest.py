import pytest

from tokendraw.cli import main


@pytest.fixture
def cli(capfd, monkeypatch):
    """Run a command, and return its status, stdout and stderr."""
    monkeypatch.delenv("TOKENDRAW_BACKEND", raising=False)

    def run(*args):
        capfd.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def refusal(cli):
    """Run a command that must be refused in one line, and return that line."""

    def run(*args):
        status, out, err = cli(*args)
        assert (status, out, len(err.splitlines())) == (2, "", 1), err
        return err

    return run
