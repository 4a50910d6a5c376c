"""What the library found on this machine."""

from typing import TypedDict

import torch

from opsmith import _fbgemm_release, gpu
from opsmith._ops.library import ops


class Info(TypedDict):
    """What `info` returns, and `opsmith info --json` prints."""

    version: str
    isa: str
    available_isas: list[str]
    threads: int
    torch: str
    packs: list[str]
    fbgemm: str | None
    fbgemm_problem: str | None
    """Why the installed FBGEMM may not load, and how to mend that."""


def info() -> Info:
    """The version, the instruction sets, the threads, the GPU packs and the installed FBGEMM."""
    version, isa, available = ops._info()
    return Info(
        version=version,
        isa=isa,
        available_isas=available,
        threads=torch.get_num_threads(),
        torch=str(torch.__version__),
        packs=sorted({pack.architecture for pack in gpu.packs() if not pack.problem}),
        fbgemm=_fbgemm_release.version(),
        fbgemm_problem=_fbgemm_release.problem(),
    )
