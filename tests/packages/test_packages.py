"""Each form of the package, in a new environment outside the checkout. `make wheel` comes first."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opsmith

ROOT = Path(__file__).parents[2]
TOOLS = Path(sys.executable).parent
README = (ROOT / "README.md").read_text()
JOBS = re.findall(r"```python\n(.*?)```", README, re.DOTALL)


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


class Environment:
    def __init__(self, folder):
        self.folder, self.tools = folder, folder / "environment/bin"
        run(TOOLS / "uv", "venv", "--seed", "--python", sys.executable, self.tools.parent)

    def install(self, *requirements):
        run(TOOLS / "uv", "pip", "install", "--python", self.tools / "python", *requirements)

    def run(self, tool, *arguments):
        """With nothing else on the path, and so with no compiler."""
        hidden = ("PATH", "PYTHONPATH", "CC", "CXX", "VIRTUAL_ENV")
        variables = {name: value for name, value in os.environ.items() if name not in hidden}
        variables["PATH"] = str(self.tools)
        return run(self.tools / tool, *arguments, cwd=self.folder, env=variables)

    def info(self):
        return json.loads(self.run("opsmith", "info", "--json"))

    def check(self):
        assert self.info()["available_isas"] == opsmith.info()["available_isas"]
        assert len(JOBS) == 3
        assert "Paris" in self.run("python", "-c", "".join(JOBS))


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_the_wheel_is_manylinux_and_bundles_no_library():
    wheel = built("opsmith-*-manylinux*.whl")
    files = run(sys.executable, "-m", "zipfile", "--list", wheel).split()
    assert [name for name in files if ".so" in name] == ["opsmith/libopsmith_torch.so"]


@pytest.mark.parametrize("pytorch", ["torch==2.11.*", "torch"])
def test_the_wheel_runs_every_job(environment, pytorch):
    environment.install(f"{built('opsmith-*.whl')}[language]", pytorch)
    environment.check()
    print("It ran under PyTorch", environment.info()["torch"])


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_a_build_from_source_has_every_kernel(environment, source):
    place = built("opsmith-*.tar.gz").as_uri() if source == "sdist" else f"git+{ROOT.as_uri()}"
    environment.install(f"opsmith[language] @ {place}")
    environment.check()


def test_the_command_for_torchrec_gives_a_stack_that_trains(environment):
    (command,) = re.findall(
        r"^pip install .*torchrec.*", (ROOT / "docs/training.md").read_text(), re.M
    )
    for step in command.replace(".[", f"{built('opsmith-*.whl')}[").split(" && "):
        environment.run(*step.replace('"', "").split())
    assert environment.info()["fbgemm_problem"] is None
    example = ROOT / "examples/torchrec_dlrm.py"
    options = ["--steps", "10", "--rows", "1000"]
    printed = environment.run(
        "torchrun", "--standalone", "--nproc-per-node", "2", example, *options
    )
    assert "'embedding_update': 10" in printed


def test_the_remedy_for_the_obvious_command_works(environment):
    environment.install(built("opsmith-*.whl"), "fbgemm-gpu-cpu", "torchrec")
    remedy = environment.info()["fbgemm_problem"].partition("run: ")[2]
    for step in remedy.split(" && "):
        environment.run(*step.replace('"', "").split())
    assert environment.info()["fbgemm_problem"] is None
    environment.run("python", "-c", "import opsmith, torchrec; opsmith.fbgemm.enable()")


def test_a_cmake_project_runs_a_program_that_python_saved(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 1)).eval()
    opsmith.compile(model, ids := torch.tensor([[3, 1, 4]])).save(tmp_path / "program")
    cmake = TOOLS / "cmake"
    run(cmake, "--build", ROOT / "build/dev", "--target", "opsmith", "opsmith_blas")
    run(cmake, "--install", ROOT / "build/dev", "--prefix", tmp_path / "prefix")
    run(cmake, "-S", ROOT / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    run(cmake, "--build", tmp_path, "--target", "run_program")
    printed = run(tmp_path / "run_program", tmp_path / "program", "3,1,4").splitlines()[0]
    found = [float(word) for word in printed.partition(":")[2].split()]
    assert found == pytest.approx(model(ids).flatten().tolist(), abs=1e-4)
