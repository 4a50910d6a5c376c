#pragma once

// Looking up quantized embedding tables, and replacing their rows meanwhile.
//
// Batches, pooling and output shapes are those of embedding.h. Id -1 is a pruned row in every
// bounds-check mode: it adds nothing, but counts in the length of a mean.

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "opsmith/embedding.h"
#include "opsmith/quantize.h"

namespace opsmith {

struct QuantizedTable {
  /// uint8 [rows, at least bytes_per_row], each row contiguous and its header first.
  /// Only updates write through it.
  View rows;
  int64_t width = 0;
  RowType type{};
  /// For a pruned table: contiguous int32 or int64, the row of each id, or -1. For a table of raw
  /// ids: the matrix that `hash_ids` wrote. Any int64 is then an id, and reads as a pruned one does
  /// if it has no row.
  ConstView remapping{};
  /// Whether `CachedRows` applies to it.
  bool cached = false;
  std::string_view name{};
  /// Whether `type` came from `choose_fp8_type`, and so nobody asked for values to be clipped to
  /// its range. Updates then refuse the values that they would saturate.
  bool automatic_range = false;
  /// Only for a lookup on a GPU: one int32 or int64 on the device, which the kernels read in place
  /// of `type.fp8_exponent_bias`. A graph's replays then follow rows that get another range.
  ConstView device_fp8_bias{};
};

/// Writes the remapping of a table whose row i belongs to `ids[i]`. The ids are distinct int32 or
/// int64, and `out` is contiguous int64 of `hashed_ids_shape`, about 23 bytes for each.
void hash_ids(const Context& context, ConstView ids, View out);
Dims hashed_ids_shape(int64_t id_count);

/// The fp8 type with 4 exponent bits whose range suits `values`, float [rows, width]. Its bias is 7
/// unless a row would lose precision, and it holds twice the largest value if any bias does.
/// Rows that `remapping` [rows] sends to -1 do not count. It fails if most rows would be zeros.
RowType choose_fp8_type(const Context& context, ConstView values, ConstView remapping = {});

/// What the bytes of a table mean, as files and checkpoints record it: this record's version, the
/// width, the bits of a value, and its exponent's bits and bias, which are zero for integer codes.
using FormatRecord = std::array<int64_t, 5>;
FormatRecord format_record(const RowType& type, int64_t width);
RowType row_type_of(const FormatRecord& record);

/// Copies of some rows, as row_cache.h keeps them.
struct CachedRows {
  View rows{};            ///< uint8 [locations, bytes].
  ConstView locations{};  ///< int32, one per id: a row of `rows`, or -1 for the table's own.
};

Dims quantized_embedding_output_shape(std::span<const QuantizedTable> tables,
                                      const EmbeddingBatch& batch,
                                      const EmbeddingOptions& options = {});

/// `embedding_forward` for quantized tables, whose types may differ. There is no global decay.
BoundsReport quantized_embedding_forward(const Context& context,
                                         std::span<const QuantizedTable> tables,
                                         const EmbeddingBatch& batch, View out,
                                         const EmbeddingOptions& options = {},
                                         const CachedRows& cache = {});

/// As `plan_embedding_forward`. Rows may be updated between runs, and during them.
Plan plan_quantized_embedding_forward(const Context& context,
                                      std::span<const QuantizedTable> tables,
                                      const EmbeddingBatch& batch, View out,
                                      const EmbeddingOptions& options = {});

/// Copies the bytes of each id's row, or zeros for a pruned one, to `out`, uint8
/// [N, bytes_per_row]. The tables need one type and width, and the pooling must be `none`.
void quantized_embedding_gather(const Context& context, std::span<const QuantizedTable> tables,
                                const EmbeddingBatch& batch, View out,
                                const EmbeddingOptions& options, const CachedRows& cache = {});

/// FBGEMM's int8 form of a pooled output. For each feature of `pooled`, float32 [B, sum of
/// `widths`], a row of `out` gets its bytes, then their float32 scale and bias.
void quantize_pooled(const Context& context, ConstView pooled, std::span<const int64_t> widths,
                     View out);

/// Replaces the rows of `ids` with `values`: floats [n, width], or uint8 rows in the table's
/// format. The last of equal ids wins. Pruned ids are skipped; returns how many were not.
/// A lookup on another thread sees each row's old value or its new one, never a mix.
/// `values` may be rows of the table itself: they are all read before any is written.
int64_t quantized_embedding_update(const Context& context, const QuantizedTable& table,
                                   ConstView ids, ConstView values);

/// Replaces all of `table.rows` with `rows`, of the same shape, with the same guarantees.
void quantized_embedding_assign(const Context& context, const QuantizedTable& table,
                                ConstView rows);

/// Tables as FBGEMM's inference module lays them out, with an entry per feature.
struct PackedTables {
  View host_weights;     ///< Flat uint8, for placement HOST (3).
  View managed_weights;  ///< The same for MANAGED (1) and MANAGED_CACHING (2).
  ConstView starts;      ///< int64 [F]: where each feature's table begins in its buffer.
  ConstView types;       ///< uint8 [F]: FBGEMM's SparseType.
  ConstView width_sums;  ///< int32 [F + 1]: the running sum of the widths.
  int64_t row_alignment = 1;
  int64_t fp8_exponent_bits = 4;
  int64_t fp8_exponent_bias = 7;
};

/// One table per feature, with its padding. It has the rows that fit before the next start.
std::vector<QuantizedTable> unpack_tables(const PackedTables& packed, ConstView placements);
/// The same for a cache, which sees only `managed_weights`. A feature whose entry in
/// `first_rows` [F + 1] is negative is not cached, and gets no rows.
std::vector<QuantizedTable> unpack_cached_tables(const PackedTables& packed, ConstView first_rows);

/// Whole rows, padding included, to be copied from one flat buffer.
struct PackedUpdates {
  ConstView bytes;    ///< Flat uint8.
  ConstView tables;   ///< [n]; this and the next two are int32 or int64.
  ConstView rows;     ///< [n]. Row -1 is skipped.
  ConstView offsets;  ///< At least n positions in `bytes`.
};

/// Applies `updates` in order, to the cache too, with the guarantee of
/// `quantized_embedding_update`.
void emb_inplace_update(const Context& context, const PackedUpdates& updates,
                        std::span<const QuantizedTable> tables, const CachedRows& cache = {});

}  // namespace opsmith
