"""Puts the source that the drift tests read in FOLDER/RELEASE/vllm, for each release not yet there.

Usage: python .ci/vllm_sources.py FOLDER. Nothing is installed or run, and no wheel is kept.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

RELEASES = ("0.26.0", "0.30.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0")
KEPT = ("vllm/__init__.py", "vllm/_version.py", "vllm/v1/")
DOWNLOAD = "pip download --quiet --no-deps --only-binary=:all: --platform=manylinux_2_28_x86_64"


def fetch(release, folder):
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        command = [sys.executable, "-m", *DOWNLOAD.split(), "-d", temporary, f"vllm=={release}"]
        subprocess.run(command, check=True)
        with ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
            names = [n for n in wheel.namelist() if n.startswith(KEPT) and n.endswith(".py")]
            wheel.extractall(Path(temporary, release), names)
        Path(temporary, release).rename(folder / release)  # whole, or not at all


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for release in RELEASES:
        if not (folder / release).exists():
            fetch(release, folder)
