"""What the library found on this machine."""

from typing import TypedDict

import torch

from opsmith import gpu
from opsmith._ops.library import ops


class Info(TypedDict):
    version: str
    isa: str
    available_isas: list[str]
    threads: int
    torch: str
    packs: list[str]


def info() -> Info:
    """The version, the instruction set in use and those available, threads, and GPU packs."""
    version, isa, available = ops._info()
    return Info(
        version=version,
        isa=isa,
        available_isas=available,
        threads=torch.get_num_threads(),
        torch=str(torch.__version__),
        packs=sorted({pack.architecture for pack in gpu.packs() if not pack.problem}),
    )
