"""The `tokendraw` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import BackendError, __version__
from . import backends, bench, check, detect, doctor, generate

_COMMANDS = {
    "generate": generate,
    "detect": detect,
    "backends": backends,
    "bench": bench,
    "check": check,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's error takes one line of stderr."""
    parser = _Parser(prog="tokendraw", description="Turn an LLM's logits into next tokens.")
    parser.add_argument("--version", action="version", version=f"tokendraw {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            status: int = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return status
    except (ValueError, BackendError) as error:
        _say(str(error))
        return 2
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        _say("interrupted")
        return 130


def _say(message: str) -> None:
    print("tokendraw:", *message.split(), file=sys.stderr)
