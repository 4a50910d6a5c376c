"""Builds the library and this GPU's pack in build/gpu, then runs the GPU tests and benchmarks.

It needs PyTorch, pytest, CMake and nvcc or the HIP compiler. It installs and downloads nothing.
Each step can run on its own once `build` has. `sanitize` needs NVIDIA's compute-sanitizer.
Given `--architecture`, `build` needs no GPU.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/gpu"
SITE = BUILD / "site"


def run(*command: object) -> None:
    paths = {"PYTHONPATH": str(SITE), "OPSMITH_PACK_PATH": str(SITE / "opsmith_packs")}
    subprocess.run([str(word) for word in command], check=True, cwd=ROOT, env=os.environ | paths)


def architecture() -> str:
    gpu = torch.cuda.get_device_properties(0)
    return str(gpu.gcnArchName).split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def build_and_install(source: Path, name: str, component: str, *definitions: str) -> None:
    run("cmake", "-S", source, "-B", BUILD / name, *(f"-D{each}" for each in definitions))
    run("cmake", "--build", BUILD / name, "--parallel", os.cpu_count())
    run("cmake", "--install", BUILD / name, "--prefix", SITE, "--component", component)


def build(target: str) -> None:
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.copytree(ROOT / "python", SITE)
    version = re.findall(r'version = "(.*)"', (ROOT / "include/opsmith/version.h").read_text())[0]
    metadata = SITE / f"opsmith-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: opsmith\nVersion: {version}\n")
    # The CPU operators are only the reference here.
    options = ("OPSMITH_BUILD_TORCH=ON", "OPSMITH_LEVELS=scalar", "OPSMITH_WITH_JSON=OFF")
    build_and_install(ROOT, "library", "python", f"Python_EXECUTABLE={sys.executable}", *options)
    build_and_install(ROOT / "packs", target, "pack", f"ARCHITECTURE={target}")


def run_tests(*options: str, under: Sequence[str] = ()) -> None:
    tests = "tests/python/gpu"
    run(*under, sys.executable, "-m", "pytest", "-q", tests, f"--confcutdir={tests}", *options)


def sanitize() -> None:
    # The allocator's large blocks would hide an access past a tensor's end. Graphs cannot do
    # without them, so their tests, and the benchmark's, are left out.
    uncached = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")
    own_kernels = "not graphs and not devices"

    def run_under(tool: str) -> None:
        sanitizer = ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1")
        run_tests("-k", own_kernels, under=(*uncached, *sanitizer))

    # The cases are small, so the tools spend their time on the host and can share the GPU.
    tools = ("memcheck", "racecheck", "synccheck", "initcheck")
    with ThreadPoolExecutor(len(tools)) as pool:
        list(pool.map(run_under, tools))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps",
        nargs="+",
        choices=["build", "test", "sanitize", "bench"],
        default=["build", "test", "bench"],
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="these benchmarks")
    parser.add_argument("--architecture", help="of the pack, such as sm_90 (default: this GPU's)")
    arguments = parser.parse_args()
    only_builds = arguments.architecture and arguments.steps == ["build"]
    if not only_builds and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. `make test` runs the same cases under emulation.")
    if "build" in arguments.steps:
        build(arguments.architecture or architecture())
    if "test" in arguments.steps:
        run_tests()
    if "sanitize" in arguments.steps:
        sanitize()
    if "bench" in arguments.steps:
        only = ["--only", *arguments.only] if arguments.only else []
        run(sys.executable, "-m", "opsmith", "bench", "gpu", "--json", *only)


if __name__ == "__main__":
    main()
