#include <cstring>
#include <vector>

#include "ops/common/checked_indices.h"
#include "ops/embedding/tables.h"
#include "opsmith/embedding.h"

namespace opsmith {

void embedding_reset_rows(const Context& context, std::span<const EmbeddingTable> tables,
                          std::span<const ConstView> rows) {
  const Check check("reset_weight_momentum");
  check.that(rows.size() == tables.size(), "there are {} lists of rows for {} tables", rows.size(),
             tables.size());
  if (tables.empty()) return;
  ops::embedding::check_weights(check, tables, {});
  std::vector<Contiguous> checked;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const ops::embedding::TableLabel label{tables, t};
    const int64_t count = tables[t].weights.size(0);
    checked.push_back(
        checked_indices(check, context, format_text("the rows of {}", label), rows[t], count));
    for (const auto array : ops::embedding::table_arrays) {
      const View& view = tables[t].*array;
      check.that(
          !view.present() ||
              (view.rank() >= 1 && view.rank() <= 2 && view.size(0) == count && view.contiguous(1)),
          "the state of {} must have {} contiguous rows, got shape {}", label, count, view.shape());
    }
  }
  // A row may be listed twice, and two threads must not write it at once.
  for (size_t t = 0; t < tables.size(); ++t) {
    for (const auto array : ops::embedding::table_arrays) {
      const Rows own = rows_of(tables[t].*array);
      for (int64_t i = 0; i < rows[t].size(0) && own.count > 0; ++i)
        std::memset(own.at(checked[t].indices()[i]), 0, own.width * size_of(own.dtype));
    }
  }
}

}  // namespace opsmith
