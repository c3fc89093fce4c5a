"""Say whether an engine would sample through tokendraw: 0 if so, 1 if not, 2 on drift."""

import argparse
from pathlib import Path

from ..integrations.vllm import find_drift, why_inactive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engine", choices=["vllm"])
    for option, package in (("--source", "vllm"), ("--gaudi-source", "vllm_gaudi")):
        parser.add_argument(
            option,
            type=_package_folder,
            metavar="DIR",
            help=f"check this {package} package for drift, in place of the installed one",
        )


def run(args: argparse.Namespace) -> int:
    if causes := find_drift(args.source, args.gaudi_source):
        print("drifted: the plugin refuses to start with this source", *causes, sep="\n- ")
        return 2
    if reason := why_inactive():
        print(f"inactive: {reason}")
        return 1
    print("active: vLLM will sample through tokendraw")
    return 0


def _package_folder(text: str) -> Path:
    if not Path(text, "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a package's folder, with an __init__.py")
    return Path(text)
