import os
import subprocess
import sys

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import opsmith
from opsmith.bench import gpu as benchmark
from opsmith.bench import harness
from opsmith.bench.embedding.workloads import TableShape, Workload
from opsmith.cli import main
from support import gpu

real = pytest.mark.skipif(not gpu.REAL, reason="needs a GPU")


def test_an_operator_with_no_gpu_kernel_says_so():
    with pytest.raises(RuntimeError, match=r"asynchronous_complete_cumsum: .* has no GPU kernel"):
        gpu.on_gpu(torch.ops.opsmith.asynchronous_complete_cumsum, torch.arange(3))


def test_info_lists_packs_and_why_one_is_of_no_use(tmp_path, monkeypatch, capsys):
    usable = opsmith.info()["packs"]
    assert usable
    (tmp_path / "sm_75").mkdir()
    folder = os.path.dirname(opsmith.gpu.packs()[0].folder)
    monkeypatch.setenv("OPSMITH_PACK_PATH", f"{tmp_path}:{folder}")
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert f"GPU packs        {', '.join(usable)}\n" in text
    assert f"{tmp_path}/sm_75 cannot be used: its index.txt is missing" in text


def test_a_missing_runtime_is_an_error_and_the_cpu_still_works():
    program = """
import torch, opsmith
from support import gpu
a = torch.ones(2, 2)
try:
    with gpu.running():
        opsmith.gemm(*gpu.placed([a, a]))
except RuntimeError as error:
    print(error, opsmith.gemm(a, a).sum())
"""
    variables = {"OPSMITH_GPU_RUNTIME": "libabsent.so", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)
    assert b"cannot open the" in printed
    assert b"libabsent.so" in printed
    assert b"tensor(8.)" in printed


def test_the_benchmark_checks_and_times_each_kernel(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", gpu.DEVICE)
    monkeypatch.setattr(benchmark, "WORKLOADS", {"tiny": Workload([TableShape(50, 8, 2)] * 2, 4)})
    monkeypatch.setattr(benchmark, "COPIES", {"copy": (1, 8, 2)})
    monkeypatch.setattr(benchmark, "SQUARES", {"square": 32})
    monkeypatch.setattr(benchmark, "SIGNAL_POINTS", 1024)
    monkeypatch.setattr(benchmark, "PROBE_BYTES", 4096)
    monkeypatch.setattr(benchmark, "QUEUED_CALLS", 1)
    if not gpu.REAL:
        monkeypatch.setattr(benchmark, "_captured", benchmark._queued)
    with gpu.running():
        tables = benchmark.run(harness.Settings(1, 0))
    assert [len(table.rows) for table in tables] == [8, 6, 1, 10, 3]


@real
def test_tensors_on_different_devices_are_refused():
    module = opsmith.nn.TableBatchedEmbedding({"a": (5, 4)}).cuda()
    with pytest.raises(RuntimeError, match="one device, got cuda:0 and cpu"):
        module(torch.tensor([1]), torch.tensor([0, 1]))


@real
def test_kernels_run_on_the_current_stream():
    a = torch.zeros(64, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert opsmith.gemm(a.add_(1), a).eq(64).all()


@real
@pytest.mark.parametrize("deferred", [False, True])
def test_tables_that_are_built_on_the_gpu_train_under_ddp(deferred, tmp_path):
    def build():
        options = {"deferred": deferred, "seed": 1, "device": "cuda"}
        return opsmith.nn.TableBatchedEmbedding(
            {"a": (5, 4)}, "sum", opsmith.optim.SGD(), **options
        )

    alone, replicated = build(), build()
    assert all(parameter.is_cuda for parameter in replicated.parameters())
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for model, module in ((alone, alone), (DistributedDataParallel(replicated), replicated)):
            model(*gpu.placed([torch.tensor([1, 3]), torch.tensor([0, 2])])).sum().backward()
            module.optimizer.step()
    finally:
        distributed.destroy_process_group()
    assert torch.equal(replicated.weights["a"], alone.weights["a"])
    assert not torch.equal(alone.weights["a"], build().weights["a"])
