"""Running a program, under the contract of every operator, and tracing a lookup in its tables."""

import json
from typing import Any, NoReturn

import torch
from torch import Tensor

from opsmith import _contract
from opsmith._ops.library import direct, fake, library, ops

_contract.enforce(library, ops._run_program.default, differentiable=True)

run_program = direct(ops._run_program.default)

# Only a trace ever holds this operator. `node` has the fields of the core's embedding node.
library.define("_table_lookup(Tensor ids, Tensor bags, Tensor? factors, str node) -> Tensor")


@fake("_table_lookup")
def empty_lookup(ids: Tensor, bags: Tensor, factors: Tensor | None, node: str) -> Tensor:
    """Zeros in the shape of its result."""
    fields = json.loads(node)
    for name, x in (("ids", ids), ("lengths" if fields["by_lengths"] else "offsets", bags)):
        if x.dim() != 1 or x.dtype not in (torch.int32, torch.int64):
            hint = "; pass ids.view(torch.int64)" if x.dtype == torch.uint64 else ""
            raise ValueError(
                f"{name} must be a vector of int32 or int64, got {x.dim()}-D {x.dtype}{hint}"
            )
    samples = (bags.size(0) - int(not fields["by_lengths"])) // fields["keys"]
    rows = ids.size(0) if fields["features"][0]["pooling"] == "none" else samples
    return ids.new_zeros((rows, *fields["sizes"]), dtype=torch.float32)


def _refuse_to_run(*_: Any) -> NoReturn:
    raise RuntimeError("a lookup in a program's tables cannot be left to PyTorch")


library.impl("_table_lookup", _refuse_to_run, "CPU")
