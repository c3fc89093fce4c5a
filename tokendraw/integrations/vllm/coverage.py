"""Which model runners a release has, and which of them the plugin covers. It reads the source."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..seams import AnyOf, Seam, check_seams, installed_source, parse
from . import v1_seams, v2_seams


@dataclass(frozen=True)
class Runner:
    """A model runner that the plugin can patch.

    Attributes:
        patcher: The module of this package whose `patch` takes the runner's module.
        since: A release of vLLM before which seams that fail are no drift, as they never held.
        draft_seams: Further seams, which only an engine with speculative decoding needs.
    """

    name: str
    module: str
    class_name: str
    patcher: str
    seams: Sequence[Seam | AnyOf] = field(repr=False)
    since: tuple[int, int] = (0, 0)
    draft_seams: Sequence[Seam] = field(default=(), repr=False)


V2 = Runner(
    "V2", "vllm.v1.worker.gpu.model_runner", "GPUModelRunner", "v2_runner", v2_seams.V2, (0, 32)
)
V1 = Runner("V1", "vllm.v1.worker.gpu_model_runner", "GPUModelRunner", "v1_runner", v1_seams.V1)
GAUDI = Runner(
    "vllm-gaudi",
    "vllm_gaudi.v1.worker.hpu_model_runner",
    "HPUModelRunner",
    "gaudi_runner",
    v1_seams.GAUDI,
    draft_seams=v1_seams.GAUDI_DRAFTS,
)
RUNNERS = (V2, V1, GAUDI)

_WORKER_SEAMS = tuple(
    Seam(
        f"vllm/v1/worker/worker_base.py:WorkerWrapperBase.{method}",
        "workers start in another way, so their runners cannot be checked",
        has=(f"self.worker.{method}(...)",),
    )
    for method in ("init_device", "initialize_from_config")
)


class Source:
    """The source of vLLM and vllm-gaudi. A folder that is not given is the installed package's."""

    def __init__(self, vllm: Path | None = None, vllm_gaudi: Path | None = None) -> None:
        given = {"vllm": vllm, "vllm_gaudi": vllm_gaudi}
        found = {package: folder or installed_source(package) for package, folder in given.items()}
        self.folders = {package: Path(folder) for package, folder in found.items() if folder}
        self.version = _version(self.folders["vllm"]) if "vllm" in self.folders else None
        self.runners = [runner for runner in RUNNERS if self._has(runner)]
        self._faults: dict[str, list[str]] = {}

    def faults(self, runner: Runner) -> list[str]:
        """A sentence for each of the runner's seams that does not hold."""
        if runner.name not in self._faults:
            self._faults[runner.name] = check_seams((*runner.seams, *_WORKER_SEAMS), self.folders)
        return self._faults[runner.name]

    def refusal(self, runner: Runner) -> str | None:
        """Why the runner is not covered, or None if it is."""
        if not (faults := self.faults(runner)):
            return None
        if self._predates(runner):
            return "it is covered from vLLM {}.{} on".format(*runner.since)
        return "; ".join(faults)

    def draft_refusal(self, runner: Runner) -> str | None:
        """Why a covered runner is refused in an engine with drafts, or None if it is not."""
        return "; ".join(check_seams(runner.draft_seams, self.folders)) or None

    def candidates(self) -> list[Runner]:
        """The runners that an engine might use. Where vllm-gaudi is, it takes over."""
        if "vllm_gaudi" in self.folders:
            return [GAUDI]
        return self.runners or ([V2, V1] if self.folders else [])

    def drift(self) -> list[str]:
        runners = self.candidates()
        current = [runner for runner in runners if not self._predates(runner)] or runners
        return list(dict.fromkeys(fault for runner in current for fault in self.faults(runner)))

    def other_runners(self) -> Iterator[str]:
        """The classes in vLLM's own workers that build a sampler, and that we do not patch."""
        if (root := self.folders.get("vllm")) is None:
            return
        ours = {self._file(runner) for runner in RUNNERS}
        for file in sorted(set(root.glob("v1/worker/**/*runner*.py")) - ours):
            for node in getattr(parse(file), "body", ()):
                if isinstance(node, ast.ClassDef) and any(map(_sets_sampler, ast.walk(node))):
                    yield node.name

    def _file(self, runner: Runner) -> Path | None:
        package, *parts = runner.module.split(".")
        folder = self.folders.get(package)
        return folder and folder.joinpath(*parts).with_suffix(".py")

    def _has(self, runner: Runner) -> bool:
        return (file := self._file(runner)) is not None and file.is_file()

    def _predates(self, runner: Runner) -> bool:
        return bool(self.version) and _release(str(self.version)) < runner.since


def find_drift(vllm: Path | None = None, vllm_gaudi: Path | None = None) -> list[str]:
    """A sentence for each seam that has moved, in the runners that an engine might use.

    Each argument is a package's folder. It defaults to the installed package, if there is one.
    """
    return Source(vllm, vllm_gaudi).drift()


def _version(folder: Path) -> str | None:
    """From the file that a build writes, and that a checkout lacks."""
    for node in getattr(parse(folder / "_version.py"), "body", ()):
        if found := re.fullmatch(r"__version__ = .*'(\d+\.\d+.*)'", ast.unparse(node)):
            return found[1]
    return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _sets_sampler(node: ast.AST) -> bool:
    stores = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return stores and ast.unparse(node) == "self.sampler"
