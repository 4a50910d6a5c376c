#include "opsmith/pruning.h"

#include <vector>

#include "base/arithmetic.h"
#include "base/hash.h"
#include "base/prefetch.h"
#include "ops/common/checked_indices.h"
#include "ops/serving/feature_ranges.h"

namespace opsmith {
namespace {

constexpr int64_t pruned = -1;
// Each lookup is one cache miss, so many must be in flight.
constexpr int64_t distance = 24;

/// Where each table's part of a map lies.
class Parts {
 public:
  Parts(const Check& check, const Context& context, std::string_view name, const ConstView& starts,
        int64_t entries)
      : starts_(checked_offsets(check, context, name, starts, entries)) {}

  int64_t count() const { return starts_.size(0) - 1; }
  int64_t start(int64_t t) const { return starts_.indices()[t]; }
  int64_t size(int64_t t) const { return below(t, count()) ? start(t + 1) - start(t) : 0; }

 private:
  Contiguous starts_;
};

/// The ids of a batch, by feature.
class FeatureIds {
 public:
  FeatureIds(const Check& check, const Context& context, const ConstView& ids,
             const ConstView& offsets, int64_t features)
      : features_(features) {
    check.index_vector("indices", ids);
    ids_ = Contiguous(context, ids);
    offsets_ = checked_offsets(check, context, "offsets", offsets, ids.size(0));
    const int64_t bags = offsets.size(0) - 1;
    check.that(features > 0 && bags % features == 0,
               "offsets must have features * batch size + 1 entries, got {} for {} features",
               bags + 1, features);
    samples_ = bags / features;
  }

  IndexArray ids() const { return ids_.indices(); }
  int64_t start(int64_t feature) const { return offsets_.indices()[feature * samples_]; }

  /// Fills `out` with `row(feature, i, later)`, where id `later` is of the same feature and worth
  /// prefetching. Features with no part of the map pass through.
  template <class Row>
  void map(const Check& check, const Context& context, const Parts& parts, const View& out,
           const Row& row) const {
    check.output("out", out, ids_.dtype(), ids_.shape());
    ops::serving::for_each_feature_range(
        context, ids_.size(0), cache_line, features_, [&](int64_t f) { return start(f); },
        [&](int64_t feature, int64_t begin, int64_t end) {
          const IndexArray given = ids();
          const bool mapped = parts.size(feature) > 0;
          with_index_type(out.dtype(), [&]<class Index>(Index) {
            for (int64_t i = begin; i < end; ++i) {
              const int64_t id = given[i];
              const int64_t found = mapped && id != pruned
                                        ? row(feature, i, given[std::min(i + distance, end - 1)])
                                        : id;
              check.that(found == static_cast<Index>(found), "row {} overflows int32", found);
              out.as<Index>()[i] = static_cast<Index>(found);
            }
          });
        });
  }

 private:
  int64_t features_;
  int64_t samples_;
  Contiguous ids_;
  Contiguous offsets_;
};

/// One table's slots, with linear probing.
struct HashPart {
  IndexArray slots;
  int64_t start;
  int64_t size;
  bool wide_ids;

  int64_t home(int64_t id) const {
    return static_cast<int64_t>((wide_ids ? mix64(id) : mix32(id)) % static_cast<uint64_t>(size));
  }
  /// The slot that holds `id`, or else the first empty one, or -1 after a whole lap.
  int64_t find(int64_t id) const {
    for (int64_t slot = home(id), left = size; left > 0; --left) {
      const int64_t key = slots[2 * (start + slot)];
      if (key == id || key == pruned) return start + slot;
      if (++slot == size) slot = 0;
    }
    return -1;
  }
};

void check_slots(const Check& check, const ConstView& slots) {
  check.that(slots.rank() == 2 && slots.size(1) == 2,
             "hash_table must have shape [slots, 2], got {}", slots.shape());
  check.index_dtype("hash_table", slots);
}

}  // namespace

void pruned_array_lookup(const Context& context, ConstView ids, ConstView offsets,
                         ConstView remappings, ConstView starts, View out) {
  const Check check("pruned_array_lookup");
  check.index_vector("index_remappings", remappings);
  const Parts parts(check, context, "index_remappings_offsets", starts, remappings.size(0));
  const FeatureIds batch(check, context, ids, offsets, parts.count());
  const Contiguous rows(context, remappings);
  batch.map(check, context, parts, out, [&](int64_t feature, int64_t i, int64_t later) {
    const int64_t start = parts.start(feature);
    const int64_t size = parts.size(feature);
    if (below(later, size)) __builtin_prefetch(rows.indices().address(start + later));
    const int64_t id = batch.ids()[i];
    check.that(below(id, size), "indices[{}] is {}, outside the {} ids of feature {}", i, id, size,
               feature);
    return rows.indices()[start + id];
  });
}

void pruned_array_lookup_from_row_idx(const Context& context, ConstView ids, ConstView tables,
                                      ConstView remappings, ConstView starts, View out) {
  const Check check("pruned_array_lookup_from_row_idx");
  check.index_vector("index_remappings", remappings);
  const Parts parts(check, context, "index_remappings_offsets", starts, remappings.size(0));
  check.index_vector("update_row_indices", ids);
  check.shape("update_table_indices", tables, ids.shape());
  const auto numbers =
      checked_indices(check, context, "update_table_indices", tables, parts.count());
  check.output("out", out, ids.dtype(), ids.shape());
  const Contiguous given(context, ids), rows(context, remappings);
  for_each_range(context, ids.size(0), cache_line, [&](int64_t begin, int64_t end) {
    with_index_type(out.dtype(), [&]<class Index>(Index) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t table = numbers.indices()[i];
        int64_t row = given.indices()[i];
        if (parts.size(table) > 0 && row != pruned) {
          check.that(below(row, parts.size(table)),
                     "update_row_indices[{}] is {}, outside the {} ids of table {}", i, row,
                     parts.size(table), table);
          row = rows.indices()[parts.start(table) + row];
        }
        check.that(row == static_cast<Index>(row), "row {} overflows int32", row);
        out.as<Index>()[i] = static_cast<Index>(row);
      }
    });
  });
}

void pruned_hashmap_lookup(const Context& context, ConstView ids, ConstView offsets,
                           ConstView slots, ConstView starts, View out) {
  const Check check("pruned_hashmap_lookup");
  check_slots(check, slots);
  const Parts parts(check, context, "hash_table_offsets", starts, slots.size(0));
  const FeatureIds batch(check, context, ids, offsets, parts.count());
  const Contiguous table(context, slots);
  const IndexArray pairs = table.indices();
  batch.map(check, context, parts, out, [&](int64_t feature, int64_t i, int64_t later) {
    const HashPart part{pairs, parts.start(feature), parts.size(feature), batch.ids().wide};
    __builtin_prefetch(pairs.address(2 * (part.start + part.home(later))));
    const int64_t slot = part.find(batch.ids()[i]);
    return slot < 0 || pairs[2 * slot] == pruned ? pruned : pairs[2 * slot + 1];
  });
}

void pruned_hashmap_insert(const Context& context, ConstView ids, ConstView rows, ConstView offsets,
                           View slots, ConstView starts) {
  const Check check("pruned_hashmap_insert");
  check_slots(check, slots);
  check.that(slots.contiguous(), "hash_table must be contiguous, got strides {}", slots.strides());
  const Parts parts(check, context, "hash_table_offsets", starts, slots.size(0));
  const FeatureIds batch(check, context, ids, offsets, parts.count());
  check.shape("dense_indices", rows, ids.shape());
  check.index_dtype("dense_indices", rows);
  const Contiguous values(context, rows);

  with_index_type(slots.dtype(), [&]<class Slot>(Slot) {
    // Whether a table has room shows only by inserting, so keep what is needed to undo it.
    struct Overwritten {
      Slot* slot;
      Slot id, row;
    };
    std::vector<std::vector<Overwritten>> undo(parts.count());
    const auto insert_feature = [&](int64_t feature, int) {
      const HashPart part{{slots.data(), sizeof(Slot) == 8},
                          parts.start(feature),
                          parts.size(feature),
                          batch.ids().wide};
      for (int64_t i = batch.start(feature); part.size > 0 && i < batch.start(feature + 1); ++i) {
        const int64_t id = batch.ids()[i];
        const int64_t row = values.indices()[i];
        if (row == pruned || id == pruned) continue;
        check.that(id == static_cast<Slot>(id) && row == static_cast<Slot>(row),
                   "id {} with row {} overflows an int32 hash_table", id, row);
        const int64_t found = part.find(id);
        check.that(found >= 0, "the {} slots of feature {} are full at indices[{}]", part.size,
                   feature, i);
        Slot* slot = slots.as<Slot>() + 2 * found;
        undo[feature].push_back({slot, slot[0], slot[1]});
        slot[0] = static_cast<Slot>(id);
        slot[1] = static_cast<Slot>(row);
      }
    };
    try {
      run_tasks(context, workers_for(context, ids.size(0) * cache_line), parts.count(),
                insert_feature);
    } catch (...) {
      for (auto& changes : undo) {
        for (; !changes.empty(); changes.pop_back()) {
          changes.back().slot[0] = changes.back().id;
          changes.back().slot[1] = changes.back().row;
        }
      }
      throw;
    }
  });
}

void init_address_lookup(const Context& context, ConstView starts, ConstView sizes,
                         View addresses) {
  const Check check("init_address_lookup");
  check.index_vector("emb_sizes", sizes);
  const int64_t tables = sizes.size(0);
  if (tables == 0) return;
  check.rank("address_lookups", addresses, 1);
  check.dtype("address_lookups", addresses, DType::int64);
  check.shape("buffer_offsets", starts, {tables + 1});
  const Parts parts(check, context, "buffer_offsets", starts, addresses.size(0));
  const Contiguous limits(context, sizes);
  ops::serving::for_each_feature_range(
      context, parts.start(tables), sizeof(int64_t), tables,
      [&](int64_t t) { return parts.start(t); },
      [&](int64_t table, int64_t begin, int64_t end) {
        if (table < 0) return;
        const int64_t start = parts.start(table);
        const int64_t limit = limits.indices()[table];
        const int64_t stride = addresses.stride(0);
        for (int64_t i = begin; i < end; ++i)
          addresses.as<int64_t>()[i * stride] = i - start < limit ? i - start : 0;
      });
}

}  // namespace opsmith
