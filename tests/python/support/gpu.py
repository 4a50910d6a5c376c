"""Runs operators on a GPU if there is one, and otherwise runs their GPU kernels under emulation."""

import contextlib
import copy
import ctypes
import os
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

REAL = torch.cuda.is_available()
DEVICE = "cuda" if REAL else "cpu"
EMULATOR = Path(__file__).parents[3] / "build/dev/tests/cpp/gpu/emulator/libopsmith_emulator.so"
EMULATION = {
    "OPSMITH_GPU_RUNTIME": str(EMULATOR),
    "OPSMITH_PACK_PATH": str(EMULATOR.with_name("opsmith_packs")),
    # PyTorch reads CPU tensors without waiting for any stream.
    "OPSMITH_EMULATE_AT_ONCE": "1",
}


class _AsIfOnGpu(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        on_cpu_anyway = ("_use_huge_pages", "quantize_rows", "dequantize_rows", "_save_embeddings")
        on_cpu_anyway += ("_choose_fp8_type", "_read_format", "_check_mapped_file")
        on_cpu_anyway += ("_origin_record",)
        on_cpu_anyway += ("_embedding_row_gradients",)
        if (
            operator.namespace != "opsmith"
            or operator._opname in on_cpu_anyway
            or (operator._opname == "draw_into" and args[0].numel() == 0)  # A check of the state.
            or not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(args))
        ):
            return operator(*args, **(kwargs or {}))
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
        return operator.redispatch(keys, *args, **(kwargs or {}))


def emulated(counter):
    function = ctypes.CDLL(os.fspath(EMULATOR))[f"emulated_{counter}"]
    function.restype = ctypes.c_int64
    return function()


def running():
    """Within it, opsmith's operators use their GPU kernels."""
    return contextlib.nullcontext() if REAL else _AsIfOnGpu()


@contextlib.contextmanager
def capturing():
    """Records the block's work in place of running it, and gives a function that replays it."""
    if REAL:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph.replay
        return
    driver = ctypes.CDLL(os.fspath(EMULATOR))
    driver.emulated_begin_capture()
    try:
        with running(), mock.patch("opsmith._gpu_checks.is_capturing", return_value=True):
            yield driver.emulated_replay
    finally:
        driver.emulated_end_capture()


def _copy_to(device, value):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(device)
    if not isinstance(value, torch.Tensor):
        return value
    # With its strides and its offset, which `to` would not keep.
    storage = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped_storage())
    storage = storage.to(device, copy=True).untyped_storage()
    moved = torch.empty(0, dtype=value.dtype, device=device)
    moved.set_(storage, value.storage_offset(), value.shape, value.stride())
    return (moved.conj() if value.is_conj() else moved).requires_grad_(value.requires_grad)


def placed(values):
    """A copy of tensors and modules on the GPU."""
    return tree_map(lambda value: _copy_to(DEVICE, value), values)


def on_gpu(function, *arguments):
    arguments = placed(arguments)
    launches = None if REAL else emulated("launches")
    with running():
        result = function(*arguments)
    assert REAL or emulated("launches") > launches
    return tree_map(lambda r: r.detach().cpu() if isinstance(r, torch.Tensor) else r, result)


def on_cpu(function, *arguments):
    return function(*tree_map(lambda value: _copy_to("cpu", value), arguments))


def assert_as_on_cpu(function, *arguments, tolerance=0.0):
    actual, expected = on_gpu(function, *arguments), on_cpu(function, *arguments)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
