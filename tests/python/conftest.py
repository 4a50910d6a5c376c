from pathlib import Path

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--movielens", type=Path, help="a MovieLens download to train the example on")
    parser.addoption("--hifloat8-table", type=Path, help="a CSV file of each code's value")
    parser.addoption("--dtype-rows", type=Path, help="a CSV file of MatmulAllReduce's dtypes")
    parser.addoption(
        "--pretrained", action="store_true", help="download models to test accuracy on"
    )
    parser.addoption("--cases", type=Path, help="a file of ATB's cases, all of which must pass")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def download(request):
    if not request.config.getoption("--pretrained"):
        pytest.skip("needs --pretrained")

    def attempt(load, *arguments, **options):
        try:
            return load(*arguments, **options)
        except OSError as fault:
            pytest.skip(f"the model hub cannot be reached: {fault}")

    return attempt
