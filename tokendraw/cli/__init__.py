"""The `tokendraw` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn, TextIO, cast

from .. import BackendError, __version__
from . import backends, bench, check, detect, doctor, generate, warmup
from .output import Results, WriteError, has_reader, say

_COMMANDS = {
    "generate": generate,
    "detect": detect,
    "backends": backends,
    "warmup": warmup,
    "bench": bench,
    "check": check,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{message}; see {self.prog} --help", self.prog)
        self.exit(2)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="tokendraw", description="Turn an LLM's logits into next tokens.")
    parser.add_argument("--version", action="version", version=f"tokendraw {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's error takes one line of stderr."""
    try:
        with redirect_stdout(cast(TextIO, Results(sys.stdout))), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            args = _parse(argv)
            return _COMMANDS[args.command].run(args)
    except (ValueError, BackendError) as error:
        say(str(error))
        return 2
    except WriteError as error:
        reader_left = isinstance(error.__cause__, BrokenPipeError)
        if has_reader() or not reader_left:  # in a script, `| head` is no fault
            say(f"cannot write the output: {error}")
        return 141 if reader_left else 2
    except KeyboardInterrupt:
        say("interrupted")
        return 130
