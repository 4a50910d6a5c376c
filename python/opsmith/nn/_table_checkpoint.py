"""Reading a quantized table's part of a `state_dict`."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from opsmith._ops.library import ops

if TYPE_CHECKING:
    from opsmith.nn.quantized_table import QuantizedTable


class Entries(NamedTuple):
    """What a checkpoint holds for one table, under the names of its buffers."""

    weight: Tensor
    remapping: Tensor | None
    format: Tensor


def format_of(row_type: str, width: int) -> Tensor:
    return torch.tensor(ops._format_record(row_type, width), device="cpu")


def entries_for(
    table: "QuantizedTable", state_dict: Mapping[str, Any], prefix: str
) -> Entries | None:
    """Raises unless `table` would read the entries as they were meant. None if there are none."""
    weight, remapping, format = (state_dict.get(prefix + name) for name in Entries._fields)
    if weight is None and remapping is None:
        return None
    try:
        format = _checked_format(table, format)
        _check_tensor("weight", weight, table.weight, [torch.uint8])
        _check_tensor("remapping", remapping, table.remapping, [torch.int32, torch.int64])
    except RuntimeError as error:
        raise RuntimeError(f"cannot load the table {prefix[:-1]!r}: {error}") from None
    assert weight is not None
    return Entries(weight, remapping, format)


def keep_meaning(table: "QuantizedTable", entries: Entries) -> bool:
    """Whether the checkpoint's rows mean what they would in `table` as it is now."""
    if not torch.equal(entries.format, table.format.cpu()):
        return False
    ours, theirs = table.remapping, entries.remapping
    return ours is None or theirs is None or torch.equal(ours, theirs.to(ours.device))


def note_keys(
    tables: Mapping[str, "QuantizedTable"],
    given: Collection[str],
    missing: list[str],
    unexpected: list[str],
) -> None:
    """Adds to the lists that `load_state_dict` returns. `tables` are by their prefixes."""
    needed = [
        prefix + name
        for prefix, table in tables.items()
        for name in ("weight", "remapping")
        if table._buffers[name] is not None
    ]
    known = {*needed, *(prefix + "format" for prefix in tables)}
    missing.extend(key for key in needed if key not in given)
    unexpected.extend(key for key in given if key not in known)


def _checked_format(table: "QuantizedTable", format: Any) -> Tensor:
    if format is None:
        # Version 0.1.0 recorded none, and gave "fp8" a bias of 7 whatever the weights were.
        return format_of("fp8" if table._automatic_range else table.row_type, table.width)
    row_type, width = ops._read_format(format.cpu())
    ours = format_of(table.row_type, table.width)
    theirs = format_of(row_type, width)
    # The bias is the record's last number.
    compared = slice(-1) if table._automatic_range else slice(None)
    if not torch.equal(ours[compared], theirs[compared]):
        raise RuntimeError(
            f"its rows are {table.width} {table.row_type} values, "
            f"but the checkpoint's are {width} {row_type} values"
        )
    return theirs


def _check_tensor(name: str, theirs: Any, ours: Tensor | None, dtypes: list[torch.dtype]) -> None:
    if ours is None:
        if theirs is not None:
            raise RuntimeError("it is not pruned, but the checkpoint's is")
    elif not isinstance(theirs, Tensor):
        raise RuntimeError(f"the checkpoint has only part of it, and no tensor for its {name}")
    elif theirs.dtype not in dtypes:
        raise RuntimeError(
            f"its {name} is {ours.dtype}, but the checkpoint's is {theirs.dtype}. "
            "Load trained weights into a TableBatchedEmbedding, and quantize that with from_float"
        )
    elif theirs.shape != ours.shape:
        raise RuntimeError(
            f"size mismatch: its {name} has shape {list(ours.shape)}, "
            f"but the checkpoint's has {list(theirs.shape)}"
        )
