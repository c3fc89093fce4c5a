"""Turns a batch's tokens into text as they come."""

from collections.abc import Callable, Sequence
from typing import TextIO

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """One request's text, in pieces that never split a character.

    Tokens are decoded after those of the previous piece, since a token's text can depend on what
    it follows.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._before = list(prompt)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        piece = self._held_text()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._before, self._held = self._held, []
        return piece

    def finish(self) -> str:
        """What is still held back, less a character that was cut short."""
        return self._held_text().rstrip(_INCOMPLETE)

    def _held_text(self) -> str:
        return self._decode(self._before + self._held)[len(self._decode(self._before)) :]


class Transcript:
    """Prints a batch's answers in order: the first unfinished one live, while the others wait."""

    def __init__(self, prompts: Sequence[str], out: TextIO) -> None:
        self._out = out
        self._waiting = [""]
        if len(prompts) > 1:
            self._waiting = [
                "\n" * (row > 0) + f"==> {prompt} <==\n" for row, prompt in enumerate(prompts)
            ]
        self._finished: set[int] = set()
        self._live = 0

    def write(self, row: int, text: str, *, last: bool = False) -> None:
        self._waiting[row] += text + "\n" * last
        if last:
            self._finished.add(row)
        while self._live < len(self._waiting):
            self._out.write(self._waiting[self._live])
            self._waiting[self._live] = ""
            if self._live not in self._finished:
                break
            self._live += 1
        self._out.flush()
