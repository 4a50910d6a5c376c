"""One program of every operator is exported, traced and compiled, and run at another level."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opsmith
from support import saved_programs
from support.calls import assert_same, each_writer, results_of, sample, tensors_in, written_by
from support.samples import PUBLIC, copy_of

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


def is_portable(name):
    """A handle belongs to one process, and packed weights to one level."""
    return name != "pack_weights" and not {"handle", "packed"} & sample(name).arguments.keys()


@pytest.fixture(scope="module")
def both_levels(tmp_path_factory):
    """For each way of saving: the results by operator, here and in a process at another level."""
    folder = tmp_path_factory.mktemp("programs")
    calls = {name: sample(name).arguments for name in filter(is_portable, PUBLIC)}
    # Inductor refuses any operator that writes to a complex argument, so the front end avoids it.
    del calls["fft_in_place"]
    # Its lists of lists are saved only once it is decomposed, which has a test of its own below.
    del calls["regroup_keyed_tensor"]
    torch.save(calls, folder / "calls")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "cache"))
        here = saved_programs.save(folder)

    info = opsmith.info()
    other = next((isa for isa in info["available_isas"] if isa != info["isa"]), info["isa"])
    environment = {
        "OPSMITH_ISA": other,
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "other cache"),
    }
    command = [sys.executable, "-W", "ignore", "-m", saved_programs.__name__, folder]
    subprocess.run(command, env={**os.environ, **environment}, check=True, timeout=600)
    there = torch.load(folder / "results")
    assert there.pop("isa") == other
    return here, there


@pytest.mark.parametrize("way", ["export", "trace", "inductor"])
def test_a_saved_program_runs_the_kernels_of_the_level_that_loads_it(both_levels, way):
    here, there = both_levels
    assert len(here[way]) > 60
    for name, results in here[way].items():
        expected = results_of(sample(name), copy_of(sample(name).arguments))
        assert_same(results, expected, name)
        assert_same(there[way][name], there["eager"][name], name)
        torch.testing.assert_close(
            there[way][name], expected, rtol=1e-4, atol=1e-4, msg=f"{name}: {{}}".format
        )


def test_a_regrouping_by_names_is_saved_without_the_names(tmp_path):
    class Regroup(torch.nn.Module):
        def forward(self, pooled):
            names = [["a", "b"]], [[1, 2]], [["b", "a"]]
            return torch.ops.opsmith.regroup_keyed_tensor([pooled], *names)[0]

    example, other = (torch.zeros(4, 3),), torch.arange(21.0).view(7, 3)
    exported = torch.export.export(Regroup(), example, dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.export.save(exported.run_decompositions(), tmp_path / "export.pt2")
    torch.jit.trace(Regroup(), example).save(tmp_path / "trace.pt")
    assert_same(torch.export.load(tmp_path / "export.pt2").module()(other), other[:, [1, 2, 0]])
    assert_same(torch.jit.load(tmp_path / "trace.pt")(other), other[:, [1, 2, 0]])


@each_writer
def test_a_trace_of_one_write_keeps_it_or_refuses(name):
    call = sample(name)
    if not written_by(call) or str(call.operator._schema).endswith("-> int"):
        pytest.skip("it writes only its handle, or has a result that the tracer refuses")
    key = written_by(call)[0]

    def write(destination):
        arguments = copy_of(call.arguments)
        arguments[key] = [destination, *arguments[key][1:]] if is_list else destination
        call.operator(**arguments)
        return destination.clone()

    is_list, before = isinstance(call.arguments[key], list), tensors_in(call.arguments[key])[0]
    if is_list:
        with pytest.raises(RuntimeError, match=f"{name}: torch.jit.trace"):
            torch.jit.trace(write, before.clone(), check_trace=False)
    else:
        traced = torch.jit.trace(write, before.clone(), check_trace=False)
        assert_same(traced(before.clone()), write(before.clone()))
