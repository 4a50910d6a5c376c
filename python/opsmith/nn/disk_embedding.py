"""Quantized embedding tables that stay on disk."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_args

import torch
from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith._ops.serving import bytes_per_row, refuse_saving_a_handle, unweighted
from opsmith.nn import _batched
from opsmith.nn import _table_checkpoint as checkpoint
from opsmith.nn._batched import BatchSizes, BoundsCheck
from opsmith.nn.quantized_embedding import QuantizedTableBatchedEmbedding
from opsmith.nn.quantized_table import QuantizedTable

_weighted = direct(ops.disk_embedding_forward.default)
_unweighted = unweighted(ops.disk_embedding_forward.default)
_update_rows = direct(ops._disk_update.default)

_COMPARED_BYTES = 2**24
"""How much of a table is compared with a checkpoint at a time."""


class DiskStatistics(NamedTuple):
    """What a `DiskEmbedding` has read, and how much it holds in memory."""

    hits: int
    """Ids whose row was in memory when their lookup began."""
    misses: int
    """The other ids, except pruned ones."""
    reads: int
    """Ranges read from the file. One can serve many misses."""
    cache_bytes: int
    """What the cache occupies when full, its index included."""
    updated_rows: int
    """Held in memory, beside the cache, until the next save."""

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)


class DiskEmbedding(torch.nn.Module):
    """Serves a file saved by `QuantizedTableBatchedEmbedding`, with the same results, keeping at
    most `cache_bytes` of it in memory: the rows in most use.

    The file is never written. Any number of threads may look up, update and save at once. A copy
    shares the open file, and has updates and a cache of its own. A pickle holds the file's path,
    a hash of its tables and the unsaved updates. It cannot be exported or traced.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        cache_bytes: int,
        *,
        output_dtype: torch.dtype = torch.float32,
        bounds_check: BoundsCheck = "fatal",
    ) -> None:
        super().__init__()
        _batched.check_choice("bounds_check", bounds_check, get_args(BoundsCheck))
        _batched.check_choice("output_dtype", output_dtype, _batched.FLOAT_DTYPES)
        self.cache_bytes = cache_bytes
        self.output_dtype = output_dtype
        self.bounds_check = bounds_check
        opened = ops._disk_open(os.fsencode(path), cache_bytes)
        self._handle, names, _, widths, feature_tables, self.pooling = opened
        self._numbers = {name: number for number, name in enumerate(names)}
        self.features = tuple(names[table] for table in feature_tables)
        self._feature_widths = [widths[table] for table in feature_tables]

    @property
    def path(self) -> str:
        """Where the file was opened, or last saved."""
        return _path_of(self._handle)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: BatchSizes | None = None,
    ) -> Tensor:
        """As `QuantizedTableBatchedEmbedding.forward`."""
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            refuse_saving_a_handle()
        lookup = _unweighted if per_sample_weights is None else _weighted
        out: Tensor = lookup(
            self._handle,
            indices,
            offsets,
            _batched.float_sample_weights(per_sample_weights, self.pooling),
            _batched.flat_batch_sizes(batch_sizes, len(self.features)),
            self.bounds_check,
            self.output_dtype,
            self.pooling,
            self._feature_widths,
        )
        return out

    def update(self, name: str, ids: Tensor, values: Tensor) -> int:
        """As `QuantizedTableBatchedEmbedding.update`. The rows stay in memory until `save`."""
        if name not in self._numbers:
            _batched.check_choice("name", name, list(self._numbers))
        written: int = _update_rows(self._handle, self._numbers[name], ids, values.detach())
        return written

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tables with their updates, and serves from that file from then on.
        `path` may be the opened one, unless other tables have been saved there since. If saving
        fails, nothing changes."""
        ops._disk_save(self._handle, os.fsencode(path))

    def statistics(self) -> DiskStatistics:
        """Counts since the file was opened."""
        return DiskStatistics(*ops._disk_statistics(self._handle))

    def extra_repr(self) -> str:
        return f"{self.path!r}, cache_bytes={self.cache_bytes}, pooling={self.pooling!r}"

    def _mapped(self) -> QuantizedTableBatchedEmbedding:
        return QuantizedTableBatchedEmbedding._over(ops._disk_map(self._handle))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Tensors that map the file, so that a checkpoint of the whole model has the tables in it.
        destination.update(self._mapped().state_dict(prefix=prefix))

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
        # This runs the hooks. PyTorch knows none of the keys, so it must not judge them.
        keys = (missing_keys, unexpected_keys)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, False, *keys, error_msgs)
        tables = self._mapped().tables
        loaded = {}
        for name, table in tables.items():
            if (entries := checkpoint.entries_for(table, state_dict, f"{prefix}{name}.")) is None:
                continue
            if not checkpoint.keep_meaning(table, entries):
                raise RuntimeError(
                    f"cannot load the table {prefix + name!r}: the checkpoint prunes other rows, "
                    "or has another fp8 range, than the file. Load it into a "
                    "QuantizedTableBatchedEmbedding, save that, and open the new file"
                )
            loaded[name] = entries.weight
        if strict:
            by_prefix = {f"{prefix}{name}.": table for name, table in tables.items()}
            given = dict.fromkeys(key for key in state_dict if key.startswith(prefix))
            checkpoint.note_keys(by_prefix, given, *keys)
        for name, weight in loaded.items():
            self._update_what_differs(name, tables[name], weight)

    def _update_what_differs(self, name: str, current: QuantizedTable, weight: Tensor) -> None:
        remapping, used = current.remapping, bytes_per_row(current.row_type, current.width)
        raw = current._ids_and_rows() if current._id_count() is None else None
        count = len(weight if remapping is None or raw else remapping)
        step = max(_COMPARED_BYTES // used, 1)
        for first in range(0, count, step):
            ids = rows = torch.arange(first, min(first + step, count), device="cpu")
            if raw:
                ids, rows = (each[first : first + step] for each in raw)
            elif remapping is not None:
                ids = ids[remapping[ids] >= 0]
                rows = remapping[ids]
            new = weight[rows, :used].cpu()
            differs = (new != current.weight[rows, :used]).any(1)
            self.update(name, ids[differs], new[differs])

    # The handle means something only in this process, and only while this module lives.

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_saving_a_handle()

    def __copy__(self) -> "DiskEmbedding":
        twin = object.__new__(type(self))
        twin.__dict__.update(super().__getstate__(), _handle=ops._disk_copy(self._handle))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "DiskEmbedding":
        twin = memo[id(self)] = object.__new__(type(self))
        state = copy.deepcopy(super().__getstate__(), memo)
        twin.__dict__.update(state, _handle=ops._disk_copy(self._handle))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Through a copy, so that a save on another thread cannot come between these calls.
        handle = ops._disk_copy(self._handle)
        path, stamp, digest = _path_of(handle), ops._disk_stamp(handle), ops._disk_digest(handle)
        # A pickle that could never be loaded is refused now, while the tables can still be saved.
        _reopen(path, 0, stamp, digest)
        updates = zip(*ops._disk_unsaved_updates(handle), strict=True)
        return {
            **super().__getstate__(),
            "_handle": dict(zip(self._numbers, updates, strict=True)),
            "path": path,
            "_file_version": stamp,
            "_digest": digest,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        updates = state["_handle"]
        # Version 0.1.0 pickled no digest, and only the stamp's size and time of modification.
        path, stamp = state.pop("path"), state.pop("_file_version")
        state["_handle"] = _reopen(path, state["cache_bytes"], stamp, state.pop("_digest", None))
        state["_numbers"] = {name: number for number, name in enumerate(updates)}
        super().__setstate__(state)
        for name, (ids, rows) in updates.items():
            self.update(name, ids.cpu(), rows.cpu())


def _path_of(handle: Tensor) -> str:
    return str(Path(os.fsdecode(bytes(ops._disk_path(handle)))))


def _reopen(path: str, cache_bytes: int, stamp: Sequence[int], digest: int | None) -> Tensor:
    """Opens the very file that had `stamp`, or else one whose tables are the same."""
    handle: Tensor = ops._disk_open(os.fsencode(path), cache_bytes)[0]
    if ops._disk_stamp(handle)[: len(stamp)] != list(stamp) and ops._disk_digest(handle) != digest:
        raise RuntimeError(f"{path!r} is no longer the file that these tables were read from")
    return handle
