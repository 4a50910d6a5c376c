"""The compiled packs and the vendors' own libraries, without a GPU, for `make test-packs`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opsmith
from support.gpu import EMULATOR

ROOT = Path(__file__).parents[2]
PACKS = ROOT / "build/packs"
ARCHITECTURES = ["gfx1011", "sm_100", "sm_120", "sm_75", "sm_80", "sm_90"]
CUDA = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]


def output_of(*command, **variables):
    return subprocess.check_output(command, env=os.environ | variables, text=True)


def functions_in(path):
    symbols = output_of("readelf", "--symbols", "--wide", path)
    return set(re.findall(r"FUNC +GLOBAL +\w+ +(?:\[.*\] +)?\d+ ([a-z]\w+)$", symbols, re.M))


def test_installed_wheels_are_found_side_by_side(tmp_path):
    for count, name in enumerate(ARCHITECTURES, 1):
        wheel = ROOT / f"dist/opsmith_device_{name}-{opsmith.__version__}-py3-none-any.whl"
        pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-index")
        output_of(*pip, "--prefix", tmp_path, wheel)
        site = str(next(tmp_path.glob("**/site-packages")))
        info = output_of(sys.executable, "-m", "opsmith", "info", PYTHONPATH=site)
        assert f"GPU packs        {', '.join(ARCHITECTURES[:count])}\n" in info


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_code_objects_hold_the_kernels_that_ran_under_emulation(name):
    emulated = list(EMULATOR.parent.glob(f"opsmith_packs/{name}/*.so"))
    assert emulated
    for library in emulated:
        (compiled,) = (PACKS / name / "opsmith_packs" / name).glob(f"{library.stem}.*")
        assert functions_in(compiled) == functions_in(library) != set()
        assert name.encode() in compiled.read_bytes()


def test_amds_kernels_have_waves_of_32_lanes():
    # Their metadata is MessagePack, in which a small integer is one byte.
    files = PACKS.glob("gfx1011/opsmith_packs/gfx1011/*.hsaco")
    sizes = re.findall(rb"\.wavefront_size(.)", b"".join(file.read_bytes() for file in files))
    assert set(sizes) == {bytes([32])}


def test_the_library_links_no_gpu_runtime():
    (library,) = Path(sys.prefix).glob("lib/*/site-packages/opsmith/libopsmith_torch.so")
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "--dynamic", library))
    assert "libtorch_cpu.so" in needed
    assert not re.search("cuda|hip", " ".join(needed))


def test_our_constants_match_the_vendors_headers():
    source = Path(__file__).with_name("vendor_headers.cpp")
    options = ("-std=c++20", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__")
    output_of("c++", *options, f"-I{ROOT}/src", f"-I{CUDA}/include", source)


def test_a_real_driver_library_with_no_gpu_gives_an_error():
    program = """
import torch, opsmith
keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
try:
    torch.ops.opsmith.gemm_plain.default.redispatch(keys, torch.ones(1, 1), torch.ones(1, 1))
except RuntimeError as error:
    print(error)
"""
    stub = str(next(CUDA.glob("**/stubs/libcuda.so")))
    assert "cuInit failed" in output_of(sys.executable, "-c", program, OPSMITH_GPU_RUNTIME=stub)


def test_the_real_hip_runtime_has_every_function_that_we_look_up():
    wanted = set(re.findall(r'"(hip[A-Z]\w+)"', (ROOT / "src/runtime/gpu/runtime.cpp").read_text()))
    library = output_of("c++", "-print-file-name=libamdhip64.so").strip()
    assert len(wanted) > 10
    assert wanted <= set(re.findall(r"\w+", output_of("nm", "-D", "--defined-only", library)))
