"""Quantized embedding tables that stay on disk."""

import os
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from opsmith._ops.library import ops
from opsmith.nn import _batched
from opsmith.nn._batched import BatchSizes, BoundsCheck
from opsmith.nn.quantized_embedding import QuantizedTableBatchedEmbedding


class DiskStatistics(NamedTuple):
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
    or a pickle holds the file's path and the unsaved updates, and has a cache of its own.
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
        self._handle, self._names, _, widths, feature_tables, self.pooling = opened
        self.features = tuple(self._names[table] for table in feature_tables)
        self._feature_widths = [widths[table] for table in feature_tables]
        self._remember(path)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: BatchSizes | None = None,
    ) -> Tensor:
        """As `QuantizedTableBatchedEmbedding.forward`."""
        out: Tensor = ops.disk_embedding_forward.default(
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
        _batched.check_choice("name", name, self._names)
        written: int = ops._disk_update(self._handle, self._names.index(name), ids, values.detach())
        return written

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tables with their updates, and serves from that file from then on.
        `path` may be the opened one. If saving fails, nothing changes."""
        ops._disk_save(self._handle, os.fsencode(path))
        self._remember(path)

    def statistics(self) -> DiskStatistics:
        """Counts since the file was opened."""
        return DiskStatistics(*ops._disk_statistics(self._handle))

    def extra_repr(self) -> str:
        return f"{self.path!r}, cache_bytes={self.cache_bytes}, pooling={self.pooling!r}"

    def _remember(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._file_version = _version_of(self.path)

    def _unchanged_path(self) -> str:
        if _version_of(self.path) != self._file_version:
            raise RuntimeError(
                f"{self.path} is no longer the file that these tables were read from"
            )
        return self.path

    def _unsaved_updates(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {n: ops._disk_unsaved_updates(self._handle, t) for t, n in enumerate(self._names)}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_handle": self._unsaved_updates()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = ops._disk_open(os.fsencode(self._unchanged_path()), self.cache_bytes)[0]
        for name, update in state["_handle"].items():
            self.update(name, *update)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Tensors that map the file, so that a checkpoint of the whole model has the tables in it.
        mapped = QuantizedTableBatchedEmbedding.open(self._unchanged_path())
        for name, update in self._unsaved_updates().items():
            mapped.update(name, *update)
        destination.update(mapped.state_dict(prefix=prefix))


def _version_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
