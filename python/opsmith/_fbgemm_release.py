"""Which FBGEMM is installed, and why it may not load.

Its wheels load only under one release of PyTorch and do not say so to pip, and TorchRec asks pip
for the CUDA build.
"""

import re
from importlib.metadata import distributions

import torch

_CPU_BUILD, _CUDA_BUILD = "fbgemm-gpu-cpu", "fbgemm-gpu"
# FBGEMM 1.N is built for PyTorch 2.(N + 5). opsmith runs under PyTorch 2.11 and later.
_AHEAD, _OLDEST, _NEWEST_TESTED = 5, 6, 9


def _builds() -> dict[str, str]:
    found = (each for name in (_CUDA_BUILD, _CPU_BUILD) for each in distributions(name=name))
    return {each.name.lower().replace("_", "-"): each.version for each in found}


def version() -> str | None:
    return next(iter(_builds().values()), None)


def _minor(version: str, major: int) -> int | None:
    """It is None for a nightly or a local build, whose version says nothing."""
    match = re.match(rf"{major}\.(\d+)\.", version)
    return int(match[1]) if match and "+git" not in version else None


def install_command() -> str:
    """For the installed PyTorch, if there is a tested FBGEMM for it, and otherwise for both."""
    wanted = (_minor(torch.__version__, 2) or 0) - _AHEAD
    if _OLDEST <= wanted <= _NEWEST_TESTED:
        return f'pip install "{_CPU_BUILD}==1.{wanted}.*"'
    return (
        f'pip install "torch==2.{_NEWEST_TESTED + _AHEAD}.*" "{_CPU_BUILD}==1.{_NEWEST_TESTED}.*"'
    )


def problem() -> str | None:
    """What is wrong with the installed packages, and the commands that mend it."""
    builds, causes, commands = _builds(), [], [install_command()]
    if _CUDA_BUILD in builds and not torch.cuda.is_available():
        causes.append(f"{_CUDA_BUILD} is the CUDA build, and PyTorch finds no GPU")
        # The two builds install into one folder, so removing either damages the other.
        commands.insert(0, f"pip uninstall --yes {' '.join(builds)}")
    own, theirs = _minor(torch.__version__, 2), _minor(version() or "", 1)
    if own is not None and theirs is not None and own != theirs + _AHEAD:
        wanted = f"PyTorch 2.{theirs + _AHEAD}"
        causes.append(f"FBGEMM {version()} is built for {wanted}, and this is {torch.__version__}")
    return f"{'; '.join(causes)}. To mend that, run: {' && '.join(commands)}" if causes else None
