#pragma once

// Checking tables and optimizers, and handing them to kernels.

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/check.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/table_key.h"
#include "ops/embedding/optimizers.h"
#include "opsmith/embedding.h"
#include "runtime/scratch.h"

namespace opsmith::ops::embedding {

using Tables = std::span<const EmbeddingTable>;

inline constexpr std::array table_arrays{&EmbeddingTable::weights, &EmbeddingTable::squares,
                                         &EmbeddingTable::momentum, &EmbeddingTable::row_steps};
inline constexpr std::array table_array_names{"weights", "squares", "momentum", "row_steps"};

/// A table in an error message: by name if it has one, and otherwise by number.
struct TableLabel {
  template <class List>
  TableLabel(const List& tables, int64_t number) : name(tables[number].name), index(number) {}

  std::string_view name;
  int64_t index;
};
std::string to_text(const TableLabel& label);

/// A function from a table's number to its label, for faults that a GPU reports.
template <class List>
auto labels_of(const List& tables) {
  return [&tables](int64_t number) { return to_text(TableLabel{tables, number}); };
}

/// It stands for the number of rows of a table in which every int64 is an id.
inline constexpr int64_t any_id = -1;

/// All that checking and dividing a batch needs to know of a table.
struct TableShape {
  int64_t rows;
  int64_t width;
  std::string_view name;
  int64_t padding_row = no_row;
};
using Shapes = std::vector<TableShape>;
Shapes shapes_of(Tables tables);

/// All that `TableShape` holds.
void check_shapes(const Check& check, Tables tables);
void check_weights(const Check& check, Tables tables, const EmbeddingOptions& options);
void check_max_gradient(const Check& check, double max_gradient);
/// The optimizer's settings, and the state that it needs in each table.
void check_trainable(const Check& check, Tables tables, const EmbeddingOptimizer& optimizer,
                     const EmbeddingOptions& options);

/// The forward pass has reported what there was to report.
inline EmbeddingOptions for_backward(EmbeddingOptions options) {
  if (options.bounds_check == BoundsCheck::warning) options.bounds_check = BoundsCheck::ignore;
  return options;
}

inline TrainedRows trained_rows(const EmbeddingTable& table) {
  return {rows_of(table.weights),
          rows_of(table.squares),
          rows_of(table.momentum),
          {rows_of(table.row_steps)}};
}

/// Checks the arguments of `embedding_initialize`, and returns `high - low`.
float checked_range(const View& weights, double low, double high);

/// Descending at a rate of -1 adds the gradient, exactly.
inline constexpr EmbeddingOptimizer gradient_adder{.learning_rate = -1,
                                                   .stochastic_rounding = false};

/// A RowScratch for each worker, wide enough for any of the tables.
class RowScratches {
 public:
  static int64_t bytes(Tables tables, int workers);
  RowScratches(Tables tables, int workers, Scratch& scratch);
  RowScratch operator[](int worker) const;

 private:
  int64_t words_;
  float* values_;
  uint32_t* random_;
};

}  // namespace opsmith::ops::embedding
