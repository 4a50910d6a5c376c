"""One embedding table in a format for serving."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsmith import _memory
from opsmith._ops.library import direct, ops
from opsmith._ops.serving import bytes_per_row
from opsmith.nn import _table_checkpoint as checkpoint

_update_rows = direct(ops._quantized_embedding_update.default)


class QuantizedTable(torch.nn.Module):
    """Rows in FBGEMM's byte layout, used without copying.

    Args:
        weight: uint8 `[rows, bytes]`. Rows may end in padding, as those of FBGEMM's module do.
        width: The number of values in a row.
        row_type: "float32", "float16", "int8", "int4", "int2" or "fp8". "fp8" has 4 exponent
            bits and a bias of 7, until a checkpoint with another bias is loaded. A type written
            like "fp8_e5b15" never changes.
        remapping: For a pruned table, the row of each id, or -1. For a table of raw ids, the
            result of `hash_ids`.
    """

    weight: Tensor
    remapping: Tensor | None
    format: Tensor
    """What the bytes mean: this record's version, the width, the bits of a value, and the bits
    and bias of its exponent."""
    _origin = torch.empty(0, dtype=torch.int64, device="cpu")
    """Which file the rows came from. With it, a copy of them cannot undo a later save there."""

    def __init__(
        self, weight: Tensor, width: int, row_type: str, remapping: Tensor | None = None
    ) -> None:
        super().__init__()
        self._set_type(row_type, width, automatic_range=row_type == "fp8")
        needed = bytes_per_row(row_type, width)
        if width < 1 or weight.dtype != torch.uint8 or weight.dim() != 2 or weight.size(1) < needed:
            raise ValueError(
                f"{width} {row_type} values a row need a uint8 weight of shape [rows, at least "
                f"{needed}], got {weight.dtype} {list(weight.shape)}"
            )
        self.register_buffer("weight", weight)
        self.register_buffer("remapping", remapping)
        self._place_format()

    @classmethod
    def from_float(
        cls, weight: Tensor, row_type: str, keep: float | Tensor | None = None
    ) -> "QuantizedTable":
        """Quantizes `weight` on the CPU, and puts the result on the device of `weight`.

        Args:
            row_type: "fp8" chooses its bias from the weights. A type that names its bias, such as
                "fp8_e4b7", clips them to its range.
            keep: Prunes. It is a boolean per row, or the fraction of rows to keep, which are those
                of the largest norm.
        """
        if weight.is_cuda:
            keep = keep.cpu() if isinstance(keep, Tensor) else keep
            return cls.from_float(weight.cpu(), row_type, keep).to(weight.device)
        weight = weight.detach()
        kept = None if keep is None else _kept_rows(weight, keep)
        remapping = None if kept is None else remapping_to(kept, len(weight))
        automatic_range = row_type == "fp8"
        if automatic_range:
            row_type = ops._choose_fp8_type(weight, remapping)
        rows = ops.quantize_rows(weight, row_type)
        if kept is not None:
            rows = _memory.use_huge_pages(rows[kept])
        table = cls(rows, weight.size(1), row_type, remapping)
        table._automatic_range = automatic_range
        return table

    @staticmethod
    def hash_ids(ids: Tensor) -> Tensor:
        """The remapping of a table whose row i belongs to `ids[i]`. Any int64 is then an id, and
        reads as a pruned one does if it has no row."""
        hashed: Tensor = ops._hash_ids(ids)
        return hashed

    @property
    def ids(self) -> Tensor:
        """The ids that have rows, in ascending order."""
        return self._ids_and_rows()[0]

    @property
    def row_type(self) -> str:
        return self._row_type_in(self._buffers)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The value of each id. Pruned ones are zero. Of raw ids, it gives those in `ids`."""
        self._check_mapped_file()
        buffers: Any = self._buffers
        weight, remapping = buffers["weight"], buffers["remapping"]
        row_type = self._row_type_in(buffers)
        values: Tensor = ops.dequantize_rows(weight.cpu(), row_type, self.width, dtype)
        values = values.to(weight.device)
        if remapping is None:
            return values
        if remapping.dim() == 2:
            return values[self._ids_and_rows()[1]]
        return torch.cat([values, values.new_zeros(1, self.width)])[remapping]

    def extra_repr(self) -> str:
        count = self._id_count()
        kept = ", raw ids" if count is None else f", pruned from {count}"
        shape = f"{len(self.weight)}, {self.width}, {self.row_type}"
        return shape if self.remapping is None else shape + kept

    def _id_count(self) -> int | None:
        """None if any int64 is an id."""
        if self.remapping is None:
            return len(self.weight)
        return None if self.remapping.dim() == 2 else len(self.remapping)

    def _ids_and_rows(self) -> tuple[Tensor, Tensor]:
        self._check_mapped_file()
        if self.remapping is None:
            return (torch.arange(len(self.weight), device="cpu"),) * 2
        remapping = self.remapping.cpu().long()
        if remapping.dim() == 1:
            kept = (remapping >= 0).nonzero()[:, 0]
            return kept, remapping[kept]
        ids, rows = remapping.chunk(2, dim=1)
        in_order = ids[rows >= 0].sort()
        return in_order.values, rows[rows >= 0][in_order.indices]

    def _set_type(self, row_type: str, width: int, automatic_range: bool) -> None:
        self.width = width
        self._given_type = row_type
        # Operators read an automatic range from `format`, so it follows the rows wherever PyTorch
        # copies buffers, as DistributedDataParallel and torch.export do.
        self._automatic_range = automatic_range
        self.register_buffer("format", checkpoint.format_of(row_type, width))

    def _row_type_in(self, buffers: Any) -> str:
        if not self._automatic_range:
            return self._given_type
        format = buffers["format"].cpu()
        if torch.equal(format, checkpoint.format_of(self._given_type, self.width)):
            return self._given_type
        row_type: str = ops._read_format(format)[0]
        return row_type

    def _type_for_operators(self) -> str:
        return "fp8" if self._automatic_range else self._given_type

    def _update(self, ids: Tensor, values: Tensor) -> int:
        buffers = self._buffers
        written: int = _update_rows(
            buffers["weight"],
            buffers["remapping"],
            self.width,
            self._type_for_operators(),
            buffers["format"] if self._automatic_range else None,
            ids,
            values.detach(),
        )
        return written

    def _check_mapped_file(self) -> None:
        if self.weight.is_cpu:
            ops._check_mapped_file(self.weight)

    def _note_origin(self, hashed: bool) -> None:
        # A tracer's stand-in for the rows maps no file.
        is_real = type(self.weight) is Tensor and self.weight.is_cpu
        if is_real and (record := ops._origin_record(self.weight, hashed)):
            self._origin = torch.tensor(record, device="cpu")

    def _place_format(self) -> None:
        self.format = self.format.to("cpu" if self.weight.is_meta else self.weight.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedTable":
        record = self.format
        super()._apply(fn, recurse)
        # `to_empty` and the meta device would lose its numbers.
        if self.format is not record:
            self.format = record
            self._place_format()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._check_mapped_file()
        for name, tensor in self._buffers.items():
            if tensor is not None:
                destination[prefix + name] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = (missing_keys, unexpected_keys)
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, *keys, error_msgs)
        entries = checkpoint.entries_for(self, state_dict, prefix)
        if strict:
            given = [key for key in state_dict if key.startswith(prefix)]
            checkpoint.note_keys({prefix: self}, given, *keys)
        if entries is not None:
            self._load(entries, assign=local_metadata.get("assign_to_params_buffers", False))

    def _load(self, entries: checkpoint.Entries, assign: bool) -> None:
        if assign:
            self._replace_buffers(entries)
        elif self.weight.is_meta:
            raise RuntimeError("a table on the meta device can be loaded only with assign=True")
        elif self.weight.is_cpu and checkpoint.keep_meaning(self, entries):
            rows = entries.weight.cpu()
            ops._quantized_embedding_assign(self.weight, self.width, self.row_type, rows)
        elif self.weight.is_cpu and not self.weight.is_shared():
            # Copied in place, rows would meet the other's remapping or range in a lookup.
            remapping = None if entries.remapping is None else _copy_of(entries.remapping)
            self._replace_buffers(
                checkpoint.Entries(_copy_of(entries.weight), remapping, entries.format)
            )
        else:
            # A GPU's captured graphs, or other processes, hold these addresses.
            for name, tensor in entries._asdict().items():
                if tensor is not None:
                    getattr(self, name).copy_(tensor)

    def _replace_buffers(self, entries: checkpoint.Entries) -> None:
        # One assignment, and other threads read `_buffers` once, so they see all three or none.
        self._buffers = {**self._buffers, **entries._asdict()}
        self._place_format()

    def __getstate__(self) -> dict[str, Any]:
        self._check_mapped_file()
        self._note_origin(hashed=True)
        state: dict[str, Any] = super().__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Version 0.1.0 pickled only the type's name.
        if row_type := self.__dict__.pop("row_type", None):
            self._set_type(row_type, self.width, automatic_range=row_type == "fp8")
        self._place_format()
        if self._origin.is_cuda:  # `map_location` moves every tensor.
            self._origin = self._origin.cpu()
        for tensor in self.buffers():
            _memory.use_huge_pages(tensor)


def _copy_of(tensor: Tensor) -> Tensor:
    return _memory.empty(tensor.shape, tensor.dtype, "cpu").copy_(tensor)


def remapping_to(kept: Tensor, ids: int) -> Tensor:
    dtype = torch.int32 if len(kept) < 2**31 else torch.int64
    remapping = _memory.empty((ids,), dtype).fill_(-1)
    remapping[kept] = torch.arange(len(kept), dtype=dtype)
    return remapping


def _kept_rows(weight: Tensor, keep: float | Tensor) -> Tensor:
    if isinstance(keep, Tensor):
        if keep.dtype != torch.bool or keep.shape != weight.shape[:1]:
            raise ValueError(
                f"keep must be a boolean for each of the {len(weight)} rows, "
                f"got {keep.dtype} {list(keep.shape)}"
            )
        return keep.nonzero().squeeze(1)
    if not 0 <= keep <= 1:
        raise ValueError(f"the fraction of rows to keep must be from 0 to 1, got {keep}")
    norms = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
    largest: Tensor = norms.argsort(descending=True, stable=True)
    # Rounded first, or 0.07 of 100 rows would be 8.
    return largest[: math.ceil(round(keep * len(weight), 6))].sort().values
