#pragma once

// Random embedding problems, and what plain float64 loops make of them.

#include <map>
#include <utility>
#include <vector>

#include "opsmith/embedding.h"
#include "support/testing.h"

namespace opsmith::test {

struct OwnedTable {
  Array weights, squares, momentum, row_steps;
  int64_t padding_row = -1;
};

/// One id of the batch.
struct Lookup {
  int64_t position;
  int64_t table;
  int64_t row;
  int64_t output;  ///< Where its bag starts in the flattened output.
  double bag_scale;
  double sample_weight;
  bool trains;  ///< False for padding, which is still read without pooling.
};

enum class Padding : uint8_t { never, sometimes };

struct Problem {
  /// `size` scales the number of samples and rows.
  Problem(Random& random, int64_t size, Padding padding = Padding::never);

  EmbeddingBatch batch() const { return {indices, offsets, sample_weights, batch_sizes}; }
  std::vector<EmbeddingTable> views() const;
  /// The same problem with tables of its own.
  Problem clone() const;
  /// Chooses an optimizer and its settings, and gives the tables some earlier state.
  EmbeddingOptimizer add_optimizer(Random& random);

  std::vector<OwnedTable> tables;
  std::vector<int64_t> feature_tables;
  std::vector<int64_t> batch_sizes;
  Array indices, offsets, sample_weights;
  EmbeddingOptions options;
  Dims output_shape;
  std::vector<Lookup> lookups;  ///< Without the ids that name no row.
};

std::vector<double> reference_forward(const Problem& problem);
std::vector<double> reference_sample_weights_gradient(const Problem& problem, const Array& gradient,
                                                      double max_gradient);
/// The gradient of each (table, row) that has one.
using RowSums = std::map<std::pair<int64_t, int64_t>, std::vector<double>>;
RowSums reference_row_gradients(const Problem& problem, const std::vector<Array>& gradients,
                                double max_gradient);
/// Updates the problem's tables, rounding to nearest.
void reference_update(const Problem& problem, const std::vector<Array>& gradients,
                      const EmbeddingOptimizer& optimizer);

}  // namespace opsmith::test
