"""Pack the samplers of vLLM and FlashInfer into one small folder, for a GPU host with no network.

    python benchmarks/pack_peers.py .peers        # needs pip, nvcc and torch, but no GPU
    python benchmarks/pack_peers.py site sglang   # only what SGLang's sampler calls of FlashInfer

Both come from their PyPI wheels with the sampling code unchanged. FlashInfer's modules
are compiled here for Hopper, which is slow: start it in the background. The folder is
other people's code, so keep it out of git. The GPU benchmarks take it as --peers.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# The wheels, and FlashInfer's modules.
PACKS = {
    "peers": (["vllm==0.35.0", "flashinfer-python==0.7.8"], ["sampling", "topk", "cake_sampling"]),
    "sglang": (["flashinfer-python==0.7.7"], ["sampling"]),
}
TVM_FFI = "apache-tvm-ffi==0.1.15.post2"
BUILD_NEEDS = [
    TVM_FFI,
    "ninja",
    "packaging",
    "nvidia-ml-py",
    "requests",
    "tqdm",
    "nvidia-curand==10.4.0.35",
]
VLLM_FILES = [
    "model_executor/warmup/jit_warmup.py",
    "model_executor/warmup/jit_warmup_triton_helper.py",
    "utils/math_utils.py",
    "v1/sample/ops/topk_topp_triton.py",
    *(
        f"v1/worker/gpu/sample/{name}.py"
        for name in ("gumbel", "min_p", "penalties", "logprob", "output", "watermark", "logit_bias")
    ),
    "v1/worker/gpu/spec_decode/rejection_sampler_utils.py",
    "v1/worker/gpu/spec_decode/fly.py",
    "v1/worker/gpu/spec_decode/draft_logits.py",
    "v1/watermarking/prfs/philox.py",
    "v1/watermarking/prfs/base.py",
]
FLASHINFER_FOLDERS = ["jit", "trace"]
COMPILE = """
import shutil, sys
from importlib import import_module
from pathlib import Path
for name in sys.argv[2:]:
    spec = getattr(import_module(f"flashinfer.jit.{name}"), f"gen_{name}_module")()
    spec.build(verbose=False)
    target = Path(sys.argv[1], spec.name)
    target.mkdir(parents=True)
    shutil.copy(spec.jit_library_path, target)
"""


def pip(*args: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, args)], check=True)


def unpack(work: Path, wheels: list[str]) -> None:
    pip("download", "--no-deps", "--only-binary=:all:", "-d", work, *wheels)
    for path in work.glob("vllm-*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(work, [f"vllm/{name}" for name in VLLM_FILES])
    with zipfile.ZipFile(next(work.glob("flashinfer*.whl"))) as wheel:
        wheel.extractall(work)
    (work / "flashinfer/__init__.py").write_text("")  # it imports every other kernel family


def compile_flashinfer(work: Path, aot: Path, modules: list[str]) -> None:
    tools = work / "tools"
    pip("install", "--target", tools, *BUILD_NEEDS)
    # The link line names the driver library, which a machine without a GPU lacks.
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", tools / "libcuda.so"], check=True)
    env = {
        "CUDA_HOME": "/usr/local/cuda",
        **os.environ,
        "CPATH": str(tools / "nvidia/cu13/include"),
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
        "FLASHINFER_WORKSPACE_BASE": str(work),
        "LIBRARY_PATH": str(tools),
        "PATH": f"{tools / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": f"{work}:{tools}",
    }
    subprocess.run([sys.executable, "-c", COMPILE, aot, *modules], env=env, check=True)


def assemble(work: Path, out: Path) -> None:
    source, target = work / "flashinfer", out / "flashinfer"
    no_cache = shutil.ignore_patterns("__pycache__")
    for folder in FLASHINFER_FOLDERS:
        shutil.copytree(source / folder, target / folder, ignore=no_cache)
    for module in source.glob("*.py"):
        shutil.copy(module, target)
    manifest = Path("data/csrc/cake_sampling/generated/manifest.json")
    (target / manifest).parent.mkdir(parents=True)
    shutil.copy(source / manifest, target / manifest)
    if (work / "vllm").exists():
        shutil.copytree(work / "vllm", out / "vllm", ignore=no_cache)
    pip(
        "install",
        "--no-deps",
        "--no-compile",
        "--only-binary=:all:",
        "--python-version",
        "3.12",
        "--platform",
        "manylinux_2_28_x86_64",
        "--target",
        out,
        TVM_FFI,
    )


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    wheels, modules = PACKS[sys.argv[2] if sys.argv[2:] else "peers"]
    with tempfile.TemporaryDirectory() as scratch:
        unpack(Path(scratch), wheels)
        assemble(Path(scratch), out)
        compile_flashinfer(Path(scratch), out / "flashinfer/data/aot", modules)
