"""Tables move to huge pages, unless that would copy memory that another process shares."""

import ctypes
import mmap
import multiprocessing
import re
import time
from pathlib import Path

import pytest
import torch

from opsmith import _memory, nn, optim
from support.plugin import plugged_in

MIB = 1 << 20
ROWS, WIDTH = 1 << 17, 64  # 32 MiB of float32.
ONE_BAG = torch.tensor([1], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)


def counted(field):
    text = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", text)[1])


def growth(field, action):
    before = counted(field)
    action()
    return counted(field) - before


def on_small_pages(count):
    # A mapping of its own, since the allocator's memory may have been on huge pages before.
    memory = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=torch.float32).fill_(1)


@pytest.fixture(autouse=True)
def moving_works():
    memory = on_small_pages(2 * MIB)
    start = -memory.data_ptr() % (2 * MIB) + memory.data_ptr()
    collapse = 25  # MADV_COLLAPSE.
    if ctypes.CDLL(None).madvise(ctypes.c_void_p(start), 2 * MIB, collapse) != 0:
        pytest.skip("this system does not move memory to huge pages")
    if "[madvise]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        pytest.skip("this system does not leave the size of pages to the program")


def quantized_lookup():
    inference = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    spec = ("", ROWS, WIDTH, inference.SparseType.FP32, inference.EmbeddingLocation.HOST)
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen([spec], device="cpu")
    module.initialize_weights()
    module.weights_host = on_small_pages(ROWS * WIDTH).view(torch.uint8)
    return lambda: module(*ONE_BAG)


def training_lookup():
    tbe = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    spec = (ROWS, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen([spec])
    module.weights_host.data = on_small_pages(ROWS * WIDTH)
    return lambda: module(*ONE_BAG)


def assigned_state():
    module = nn.TableBatchedEmbedding({"t": (ROWS, WIDTH)}, optimizer=optim.SGD(0.1))
    state = {
        key: on_small_pages(ROWS * WIDTH).view(ROWS, WIDTH) if key.endswith("weight") else value
        for key, value in module.state_dict().items()
    }
    # Otherwise freeing the module's own table would hide the growth.
    kept = module.state_dict()
    return lambda: (module.load_state_dict(state, assign=True), kept)


@pytest.mark.filterwarnings("ignore:(?s).*(EXPERIMENTAL|fork)")
@pytest.mark.parametrize("prepare", [quantized_lookup, training_lookup, assigned_state])
def test_only_a_sole_owner_moves_its_tables(prepare):
    pytest.importorskip("fbgemm_gpu")
    first_use = prepare()
    forking = multiprocessing.get_context("fork")
    parent, child = forking.Pipe()

    def worker():
        torch.set_num_threads(1)
        child.send(growth("AnonHugePages", first_use))

    with plugged_in():
        process = forking.Process(target=worker)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        assert parent.recv() < 8 * MIB
        assert growth("AnonHugePages", first_use) >= 24 * MIB


def test_a_parent_moves_only_what_its_child_does_not_share():
    table = on_small_pages(ROWS * WIDTH)
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    try:
        table[: len(table) // 2] = 2
        assert (
            12 * MIB <= growth("AnonHugePages", lambda: _memory.use_huge_pages(table)) <= 18 * MIB
        )
    finally:
        child.kill()
        child.join()
