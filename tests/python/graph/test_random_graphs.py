"""Random models against PyTorch: with each rewrite off, on any threads, at every level."""

import os
import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import opsmith
from opsmith._compile import partition, recipe, samples, tracing
from opsmith._compile.lowered import NO_RANGES
from opsmith._compile.program import Program
from opsmith._compile.traced import tensors_of
from opsmith._quantize.request import Request
from opsmith.bench.harness import threads
from support.programs import REWRITES, assert_same_results, error, operators_of
from support.random_graphs import RandomGraph

SHAPES = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
CHOICES = [(), REWRITES, *([name] for name in REWRITES)]


def images():
    return [torch.randn(shape) for shape in ((2, 8, 5, 6), (1, 8, 1, 3), (3, 8, 19, 17))]


def programs_of(model, request):
    """One for each choice of rewrites. Tracing takes longest, so they share a trace."""
    tensors = tensors_of(model)
    traced = tracing.trace(model, images()[:1], {}, SHAPES)
    lowered = partition.lower(traced, tensors, recipe._formats_of(model, request), {})
    assert lowered.fallbacks == []
    tensors, ranges = tensors | lowered.constants, NO_RANGES
    if request.calibrated:
        calibrator = samples.Calibrator(tensors)
        for x in images() * 2:
            calibrator.add(lowered, [x])
        ranges = calibrator.ranges()
    (part,) = lowered.parts
    own = [tensors[name] for name in part.tensors]
    return [Program(lowered, [part.compile(own, ranges, without)], {}) for without in CHOICES]


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_no_rewrite_and_no_thread_changes_the_result(seed):
    programs = programs_of(model := RandomGraph(seed), Request("float32"))
    assert len(operators_of(programs[0])) <= len(operators_of(programs[1]))
    for x in images():
        expected = model(x)
        for program in programs:
            assert_same_results(program(x), expected, 2e-4)
    for count in (1, 3, 8):
        with threads(count):
            found = programs[0](x)
        assert_same_results(found, programs[0](x), 0)


@pytest.mark.parametrize("seed", range(100, 108))
@pytest.mark.parametrize("calibrated", [False, True])
@torch.no_grad()
def test_int8_is_close_with_any_rewrites(seed, calibrated):
    model = RandomGraph(seed, 16)
    programs = programs_of(model, Request("int8", "int8", calibrated=calibrated))
    x = images()[2]
    expected = model(x)
    for program in programs:
        # Fixed ranges cost most where a value is a small difference of large ones.
        errors = sorted(map(error, program(x), expected))
        assert errors[len(errors) // 2] < 0.05
        assert errors[-1] < (0.25 if calibrated else 0.08)
    with threads(5):
        found = programs[0](x)
    assert_same_results(found, programs[0](x), 0)


RUN = """
import torch, opsmith
from support.programs import error
for name, (x, expected, bound) in torch.load("cases").items():
    for found, wanted in zip(opsmith.load(name)(x), expected, strict=True):
        assert error(found, wanted) <= bound, (name, error(found, wanted))
"""


def test_a_file_that_one_level_saved_runs_at_every_level(tmp_path):
    x, cases = images()[2], {}
    # A sum that is rounded differently can move a code by one, which later layers carry on.
    ways = [
        ({}, 1e-5),
        ({"weights": "int4", "group_size": 8}, 1e-5),
        ({"weights": "bfloat16"}, 1e-5),
        ({"weights": "int7", "activations": "int8"}, 5e-3),
        ({"weights": "int8", "calibration": [x]}, 5e-3),
    ]
    for seed, (options, bound) in enumerate(ways):
        program = opsmith.compile(RandomGraph(200 + seed), x, **options)
        program.save(tmp_path / str(seed))
        assert_same_results(opsmith.load(tmp_path / str(seed))(x), program(x), 0)
        cases[str(seed)] = x, program(x), bound
    torch.save(cases, tmp_path / "cases")
    for level in opsmith.info()["available_isas"]:
        path = os.pathsep.join(sys.path)
        environment = {**os.environ, "OPSMITH_ISA": level, "PYTHONPATH": path}
        subprocess.run([sys.executable, "-c", RUN], cwd=tmp_path, env=environment, check=True)
