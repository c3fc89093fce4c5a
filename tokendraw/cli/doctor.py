"""Say whether an engine would sample through tokendraw: 0 if so, 1 if not, 2 on drift."""

import argparse
from pathlib import Path

from ..integrations.vllm import why_inactive
from ..integrations.vllm.coverage import Source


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
    source = Source(args.source, args.gaudi_source)
    given, causes = args.source or args.gaudi_source, source.drift()
    # An installed engine is not held up by drift in a runner that it will not use.
    if causes and (given or why_inactive()):
        print("drifted: the plugin refuses to start with this source", *causes, sep="\n- ")
        status = 2
    elif not causes and (reason := why_inactive()):
        print(f"inactive: {reason}")
        status = 1
    else:
        print("active: vLLM will sample through tokendraw")
        status = 0
    if source.folders:
        _print_runners(source)
    return status


def _print_runners(source: Source) -> None:
    folders = " and ".join(map(str, source.folders.values()))
    print(f"\nThe runners of vLLM {source.version or '(version unknown)'}, in {folders}:")
    for runner in source.runners:
        if reason := source.refusal(runner):
            print(f"- {runner.name}: refused: {reason}")
        elif reason := source.draft_refusal(runner):
            print(f"- {runner.name}: covered, but refused with speculative decoding: {reason}")
        else:
            print(f"- {runner.name}: covered")
    for name in (*source.other_runners(), "that of any other platform, such as TPU"):
        print(f"- {name}: refused")


def _package_folder(text: str) -> Path:
    if not Path(text, "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a package's folder, with an __init__.py")
    return Path(text)
