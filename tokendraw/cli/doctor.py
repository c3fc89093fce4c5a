"""Say whether an engine would sample through tokendraw: 0 if so, 1 if not, 2 on drift."""

import argparse
from collections.abc import Callable
from pathlib import Path

from ..integrations import sglang, vllm
from ..integrations.vllm.coverage import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engine", choices=["vllm", "sglang"])
    for option, package in (("--source", "vllm or sglang"), ("--gaudi-source", "vllm_gaudi")):
        parser.add_argument(
            option,
            type=_package_folder,
            metavar="DIR",
            help=f"check this {package} package for drift, in place of the installed one",
        )


def run(args: argparse.Namespace) -> int:
    if args.engine == "sglang":
        if args.gaudi_source:
            raise ValueError("--gaudi-source is for vllm alone")
        active = "SGLang will sample through tokendraw, given --sampling-backend tokendraw"
        return _verdict(sglang.find_drift(args.source), args.source, sglang.why_inactive, active)
    source, active = Source(args.source, args.gaudi_source), "vLLM will sample through tokendraw"
    status = _verdict(source.drift(), args.source or args.gaudi_source, vllm.why_inactive, active)
    if source.folders:
        _print_runners(source)
    return status


def _verdict(
    causes: list[str], given: Path | None, why_inactive: Callable[[], str | None], active: str
) -> int:
    # An installed engine is not held up by drift in a runner that it will not use.
    if causes and (given or why_inactive()):
        print("drifted: the plugin refuses to start with this source", *causes, sep="\n- ")
        return 2
    if not causes and (reason := why_inactive()):
        print(f"inactive: {reason}")
        return 1
    print(f"active: {active}")
    return 0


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
