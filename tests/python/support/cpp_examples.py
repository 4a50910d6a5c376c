"""The C++ examples that `make test` builds, for the tests that make their files."""

import subprocess
from pathlib import Path

import pytest


def run_example(name, *arguments):
    program = Path(__file__).parents[3] / f"build/dev/tests/cpp/opsmith_{name}"
    if not program.exists():
        pytest.skip("needs `make build-tests`")
    result = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout
