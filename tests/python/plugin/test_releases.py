"""What `enable()` and `opsmith info` say of an FBGEMM that does not suit the machine."""

import sys

import pytest
import torch

import opsmith
from opsmith import _fbgemm_release
from opsmith.cli import main


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts packages that fail as FBGEMM's libraries do in the place of all that are installed."""

    def install(pytorch, **builds):
        monkeypatch.setattr(torch, "__version__", pytorch)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        monkeypatch.delitem(sys.modules, "fbgemm_gpu", raising=False)
        for name, version in builds.items():
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            (tmp_path / "fbgemm_gpu.py").write_text("raise OSError('undefined symbol')")

    return install


@pytest.mark.parametrize(
    ("pytorch", "builds", "cause", "remedy"),
    [
        (
            "2.16.0+cu130",
            {"fbgemm_gpu_cpu": "1.9.0"},
            "FBGEMM 1.9.0 is built for PyTorch 2.14, and this is 2.16.0+cu130",
            'pip install "torch==2.14.*" "fbgemm-gpu-cpu==1.9.*"',
        ),
        (
            "2.13.0",
            {"fbgemm_gpu_cpu": "1.9.0"},
            "FBGEMM 1.9.0 is built for PyTorch 2.14, and this is 2.13.0",
            'pip install "fbgemm-gpu-cpu==1.8.*"',
        ),
        (
            "2.13.0",
            {"fbgemm_gpu": "1.8.0", "fbgemm_gpu_cpu": "1.8.0"},
            "fbgemm-gpu is the CUDA build, and PyTorch finds no GPU",
            'pip uninstall --yes fbgemm-gpu fbgemm-gpu-cpu && pip install "fbgemm-gpu-cpu==1.8.*"',
        ),
    ],
)
def test_a_mismatch_is_named_with_its_remedy(install, capsys, pytorch, builds, cause, remedy):
    install(pytorch, **builds)
    message = f"{cause}. To mend that, run: {remedy}"
    with pytest.raises(ImportError) as raised:
        opsmith.fbgemm.enable()
    assert str(raised.value) == f"FBGEMM cannot be loaded: {message}"
    assert not opsmith.fbgemm.is_enabled()
    assert main(["info"]) == 0
    assert f"  {message}\n" in capsys.readouterr().out


def test_a_missing_fbgemm_comes_with_the_release_for_this_pytorch(install):
    install("2.12.1")
    with pytest.raises(ImportError, match=r'needs FBGEMM: pip install "fbgemm-gpu-cpu==1\.7\.\*"'):
        opsmith.fbgemm.enable()
    assert opsmith.info()["fbgemm"] is None


@pytest.mark.parametrize("version", ["1.8.0", "2027.1.1", "1.9.0+git1234"])
def test_any_other_failure_is_not_blamed_on_the_releases(install, version):
    install("2.13.0", fbgemm_gpu_cpu=version)
    assert _fbgemm_release.problem() is None
    with pytest.raises(OSError, match="undefined symbol"):
        opsmith.fbgemm.enable()
