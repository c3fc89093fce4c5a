"""What every command writes passes through here: as text, and with a failed write told."""

import io
import os
import re
import sys
from contextlib import suppress
from typing import TextIO

# What a terminal obeys, where it should show: control codes but for tabs and line ends, and the
# marks that reverse the text after them. Also the stand-ins for a file name's undecodable bytes.
_CONTROLS = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)


class WriteError(Exception):
    """Stdout failed. It is no `OSError`, which argparse would swallow."""


def visible(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class Results(io.TextIOBase):
    """Stands in for stdout. A file or a pipe gets the text as it is, so that it can be detected."""

    def __init__(self, stream: TextIO | None) -> None:
        if stream is None:
            raise WriteError("stdout is closed")
        self._stream, self._is_terminal = stream, stream.isatty()

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        shown = visible(text) if self._is_terminal else text
        encoding = self._stream.encoding or "utf-8"  # a model may write what it cannot hold
        try:
            self._stream.write(shown.encode(encoding, "replace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            _discard(self._stream)
            raise WriteError(error.strerror or str(error)) from error
        return len(text)


def note(text: str, end: str = "\n") -> None:
    """Write to stderr. If that fails there is nobody to tell, and the results still count."""
    if sys.stderr is not None:
        try:
            print(visible(text), end=end, file=sys.stderr, flush=True)
        except OSError:
            _discard(sys.stderr)


def say(message: str, speaker: str = "tokendraw") -> None:
    note(f"{speaker}: {one_line(message)}")


def progress(message: str) -> None:
    """Say what a person is waiting for."""
    if has_reader():
        say(message)


def one_line(text: str) -> str:
    return visible(" ".join(text.split()))


def has_reader() -> bool:
    """Whether a person is watching stderr."""
    return sys.stderr is not None and sys.stderr.isatty()


def _discard(stream: TextIO) -> None:
    """Python flushes the stream again as it exits, and would complain then."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
