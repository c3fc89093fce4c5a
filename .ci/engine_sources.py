"""Puts the source that the drift tests read in FOLDER/RELEASE/PACKAGE, for each one not yet there.

Usage: python .ci/engine_sources.py FOLDER. Nothing is installed or run, and no wheel is kept.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

RELEASES = {
    "vllm": ("0.26.0", "0.30.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0"),
    "sglang": ("1.0.1",),
}
KEPT = (
    *("vllm/__init__.py", "vllm/_version.py", "vllm/v1/", "sglang/__init__.py"),
    *("sglang/srt/layers/sampler.py", "sglang/srt/layers/logprob_processor.py"),
    *("sglang/srt/managers/tp_worker.py", "sglang/srt/managers/utils.py"),
    *(
        "sglang/srt/model_executor/model_runner.py",
        "sglang/srt/arg_groups/",
        "sglang/srt/sampling/",
    ),
)
DOWNLOAD = (
    "pip download --quiet --no-deps --only-binary=:all: --python-version=3.12 "
    "--platform=manylinux_2_28_x86_64 --platform=manylinux_2_34_x86_64"
)


def fetch(package, release, target):
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary:
        wanted = f"{package}=={release}"
        subprocess.run(
            [sys.executable, "-m", *DOWNLOAD.split(), "-d", temporary, wanted], check=True
        )
        with ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
            names = [n for n in wheel.namelist() if n.startswith(KEPT) and n.endswith(".py")]
            wheel.extractall(temporary, names)
        Path(temporary, package).rename(target)  # whole, or not at all


if __name__ == "__main__":
    for package, releases in RELEASES.items():
        for release in releases:
            if not (target := Path(sys.argv[1], release, package)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                fetch(package, release, target)
