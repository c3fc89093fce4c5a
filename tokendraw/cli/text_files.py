"""Reads text as people save it."""

import codecs
import re
import sys
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str, label: str, encoding: str | None = None) -> str:
    """A file, or stdin for "-", with plain newlines and none at its end.

    Raises `ValueError`, which calls the file `label` and shows none of its content.
    """
    if path == "-" and sys.stdin is None:
        raise ValueError(f"cannot read {label}: stdin is closed")
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {label}: {error.strerror}") from None
    encoding = encoding or _encoding_of(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"there is no text encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{label} is not {encoding} text, from byte {error.start} on; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{label} holds NUL characters, so it is not text; save it as UTF-8")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff")).rstrip("\n")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) * 4 > len(data):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
