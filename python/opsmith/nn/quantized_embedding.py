"""Many quantized embedding tables in memory, looked up in one call."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, cast, get_args

import torch
from torch import Tensor

from opsmith._ops.embedding import LookupOptions
from opsmith._ops.library import direct, ops
from opsmith._ops.serving import unweighted
from opsmith.nn import _batched
from opsmith.nn import _table_checkpoint as checkpoint
from opsmith.nn._batched import BatchSizes, BoundsCheck, Pooling
from opsmith.nn.quantized_table import QuantizedTable

Keep = float | Tensor | None

_weighted = direct(ops.quantized_embedding_forward.default)
_unweighted = unweighted(ops.quantized_embedding_forward.default)


class QuantizedTableBatchedEmbedding(_batched.ModuleOfTables):
    """Quantized tables for serving. Build one with `from_float` or `open`.

    The arguments are those of `TableBatchedEmbedding`, except that id -1 is always allowed: like
    a pruned id, it adds nothing. Any number of threads may look up, update, load and save at once.
    """

    def __init__(
        self,
        tables: Mapping[str, QuantizedTable],
        pooling: Pooling = "sum",
        *,
        features: Sequence[str] | None = None,
        output_dtype: torch.dtype = torch.float32,
        bounds_check: BoundsCheck = "fatal",
    ) -> None:
        super().__init__()
        _batched.check_choice("pooling", pooling, get_args(Pooling))
        _batched.check_choice("bounds_check", bounds_check, get_args(BoundsCheck))
        _batched.check_choice("output_dtype", output_dtype, _batched.FLOAT_DTYPES)
        self.features = tuple(tables if features is None else features)
        widths = {name: table.width for name, table in tables.items()}
        _batched.check_features(widths, self.features, pooling)

        numbers = {name: number for number, name in enumerate(tables)}
        in_order = self.features == tuple(tables)
        feature_tables = [] if in_order else [numbers[name] for name in self.features]
        self._options = LookupOptions(pooling, feature_tables, bounds_check, ".".join(tables))
        self.output_dtype = output_dtype
        # Not add_module, which would refuse names such as "type" and "save".
        self._modules.update(tables)
        self._describe_tables()

    @classmethod
    def from_float(
        cls,
        module: torch.nn.Module,
        row_type: str | Mapping[str, str] | None = None,
        *,
        keep: Keep | Mapping[str, Keep] = None,
        **options: Any,
    ) -> "QuantizedTableBatchedEmbedding":
        """Quantizes a trained module, and keeps its pooling, features and options.

        Args:
            module: A `TableBatchedEmbedding`, a `DynamicEmbedding`, or one of TorchRec's
                collections. If it is sharded, all its ranks call this, and each gets the result.
            row_type: One of `QuantizedTable`'s types, or one for each table by name. "fp8"
                chooses each table's range from its weights. The default is "int8", except that
                tables which are quantized already keep their codes.
            keep: Prunes, as in `QuantizedTable.from_float`. A mapping may leave tables out.
            options: `output_dtype` or `bounds_check`, to change them.
        """
        # That package describes this module too, so it cannot be imported before it.
        from opsmith._tables.quantizing import quantized_tables, served_lookups

        lookups = served_lookups(module)
        tables = quantized_tables(lookups, row_type, keep)
        inherited = {"output_dtype": lookups.output_dtype, "bounds_check": lookups.bounds_check}
        pooling = cast(Pooling, lookups.features[0].pooling)
        features = [feature.table.name for feature in lookups.features]
        return cls(tables, pooling, features=features, **{**inherited, **options})

    @classmethod
    def open(cls, path: str | os.PathLike[str], **options: Any) -> "QuantizedTableBatchedEmbedding":
        """Maps a saved file into memory, reading only its header. The file is never written.

        `options` are `output_dtype` and `bounds_check`. `DiskEmbedding` opens the same file
        within a memory budget.
        """
        return cls._over(ops._map_embeddings(os.fsencode(path)), **options)

    @classmethod
    def _over(cls, mapped: Sequence[Any], **options: Any) -> "QuantizedTableBatchedEmbedding":
        *columns, feature_tables, pooling = mapped
        tables = {}
        for weight, ids, automatic_range, name, row_type, width in zip(*columns, strict=True):
            remapping = None if ids.dtype == torch.uint8 else ids
            tables[name] = QuantizedTable(weight, width, row_type, remapping)
            tables[name]._automatic_range = bool(automatic_range)
            tables[name]._note_origin(hashed=False)
        names = list(tables)
        return cls(tables, pooling, features=[names[t] for t in feature_tables], **options)

    @property
    def pooling(self) -> str:
        return self._options.pooling

    @property
    def tables(self) -> dict[str, QuantizedTable]:
        """Each table, by name."""
        tables = cast(dict[str, QuantizedTable], dict(self._modules))
        return _batched.by_name(tables, self.add_module)

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        """Replaces one of the tables."""
        _batched.check_choice("name", name, list(self._modules))
        if not isinstance(module, QuantizedTable):
            raise TypeError(f"table {name!r} must be a QuantizedTable, got {type(module).__name__}")
        self._modules[name] = module
        self._describe_tables()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: BatchSizes | None = None,
    ) -> Tensor:
        """As `TableBatchedEmbedding.forward`. The result has no gradient."""
        lookup = _unweighted if per_sample_weights is None else _weighted
        out: Tensor = lookup(
            *self._tensors(),
            *self._description,
            indices,
            offsets,
            _batched.float_sample_weights(per_sample_weights, self._options.pooling),
            _batched.flat_batch_sizes(batch_sizes, len(self.features)),
            *self._options,
            self.output_dtype,
        )
        return out

    def update(self, name: str, ids: Tensor, values: Tensor) -> int:
        """Replaces rows of a table with `values`: floats `[len(ids), width]`, or encoded rows.

        A lookup on another thread sees each row's old value or its new one. The last of equal ids
        wins. Pruned ids, and raw ids that have no row, are skipped; the result is the number that
        were not. Values beyond the range that "fp8" chose are refused.
        """
        if name not in self._modules:
            _batched.check_choice("name", name, list(self._modules))
        return cast(QuantizedTable, self._modules[name])._update(ids, values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. If that fails, `path` is left as it was. A file of embeddings
        that is already there keeps everything but its tables."""
        ops._save_embeddings(
            *([tensor.cpu() for tensor in each] for each in self._tensors()),
            *self._description,
            self._options.pooling,
            self._options.feature_tables,
            self._options.names,
            list(os.fsencode(path)),
            [table._origin for table in self.tables.values()],
        )

    def extra_repr(self) -> str:
        return f"pooling={self.pooling!r}"

    def _describe_tables(self) -> None:
        """Gathers, once, what the operators need to know besides the tensors."""
        tables = self.tables.values()
        self._pruned = [t for t, table in enumerate(tables) if table.remapping is not None]
        self._automatic = [t for t, table in enumerate(tables) if table._automatic_range]
        types = ".".join(table._type_for_operators() for table in tables)
        self._description = ([table.width for table in tables], self._pruned, types)

    def _tensors(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        # Through the dictionaries: Module.__getattr__ would cost a microsecond per tensor.
        tables: Any = self._modules.values()
        if not self._pruned and not self._automatic:
            return [table._buffers["weight"] for table in tables], [], []
        buffers = [table._buffers for table in tables]
        weights = [table["weight"] for table in buffers]
        formats = [buffers[t]["format"] for t in self._automatic]
        if weights[0].is_meta:
            formats = [format.to("meta") for format in formats]
        return weights, [buffers[t]["remapping"] for t in self._pruned], formats

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)
        # Every table is checked before the first is loaded.
        for name, table in self.tables.items():
            checkpoint.entries_for(table, state_dict, f"{prefix}{name}.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._describe_tables()
