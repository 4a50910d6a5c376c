#pragma once

// Table-batched embeddings: many tables looked up, and trained, in one call.
//
// A batch has F features and B samples. Each feature reads one table, and gives each sample a bag
// of ids. All arithmetic is float32. No result depends on the number of threads.

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "opsmith/memory.h"
#include "opsmith/plan.h"
#include "opsmith/view.h"

namespace opsmith {

/// A table and its optimizer state. Rows may be any distance apart, but each is contiguous.
/// Only `embedding_update` writes through these views. State starts at zero.
struct EmbeddingTable {
  View weights;             ///< [rows, width]: float32, float16 or bfloat16.
  View squares{};           ///< The sum or mean of squared gradients: float32 [rows, width], or
                            ///< [rows] if row-wise. Adam also takes bfloat16.
  View momentum{};          ///< The optimizer's other array, such as Adam's mean gradient: float32
                            ///< [rows, width]. Both kinds of Adam also take bfloat16.
  View row_steps{};         ///< [rows], int64 or float32. Under global decay, the step that last
                            ///< updated each row; under row-wise bias correction, how many did.
  std::string_view name{};  ///< For error messages.
  /// A row that stands for "no id", or -1. It gets no gradient, and a pooled bag leaves it out,
  /// also from the length of a mean. It is for the CPU only.
  int64_t padding_row = -1;
};

struct EmbeddingBatch {
  ConstView indices;               ///< [N], int32 or int64.
  ConstView offsets;               ///< [F * B + 1], int32 or int64. Bag (f, b) is the ids from
                                   ///< offsets[f * B + b] up to the next offset.
  ConstView per_sample_weights{};  ///< Optional float32 [N]. Ignored without pooling.
  /// For a batch size that varies by feature: F * R counts, where entry f * R + r is the number of
  /// bags that feature f has from rank r. Bags are stored in that order.
  std::span<const int64_t> batch_sizes{};
};

enum class Pooling : uint8_t { sum, mean, none };
std::string_view name_of(Pooling pooling);

/// What happens to ids outside their table, and to offsets that decrease or leave [0, N].
/// The two repairing modes read a bad id as 0 and clamp a bad offset. In them id -1 is no fault:
/// it adds nothing and gets no update, although it counts in the length of a mean.
enum class BoundsCheck : uint8_t {
  fatal,    ///< Throw.
  warning,  ///< Repair and report.
  ignore,   ///< Repair.
};

struct BoundsReport {
  int64_t violations = 0;
  std::string first;  ///< Describes the first of them.
};

/// Lazy weight decay of the rows that a step does not touch. A row last updated in step q > 0 is
/// read as if multiplied by max(lower_bound, (1 - rate)^(step - q - 1)).
struct GlobalDecay {
  double rate = 0;  ///< Learning rate times weight decay.
  double lower_bound = 0;
  int64_t step = 1;
};

/// How a batch is looked up. Give the forward and backward operators the same options.
struct EmbeddingOptions {
  Pooling pooling = Pooling::sum;
  std::span<const int64_t> feature_tables{};  ///< The table of each feature. Empty: one each.
  BoundsCheck bounds_check = BoundsCheck::fatal;
  std::optional<GlobalDecay> global_decay{};  ///< Row-wise Adagrad only. Needs `row_steps`.
};

enum class OptimizerKind : uint8_t {
  sgd,
  adagrad,
  rowwise_adagrad,
  adam,
  partial_rowwise_adam,
  lamb,
  partial_rowwise_lamb,
  lars,
  ftrl,
  rmsprop,
  adadelta
};
enum class WeightDecayMode : uint8_t { none, l2, decoupled };

/// One step of an optimizer. docs/embedding.md has the formulas.
struct EmbeddingOptimizer {
  OptimizerKind kind = OptimizerKind::sgd;
  double learning_rate = 0.01;
  double eps = 1e-8;        ///< FTRL's beta, too.
  double beta1 = 0.9;       ///< Of the mean gradient. LARS's momentum, too.
  double beta2 = 0.999;     ///< Of the mean square. RMSprop's alpha and Adadelta's rho, too.
  double weight_decay = 0;  ///< Not for SGD or Adagrad. Only row-wise Adagrad reads the mode.
  WeightDecayMode weight_decay_mode = WeightDecayMode::none;
  double max_norm = 0;                   ///< Row-wise Adagrad. Zero is no limit.
  bool rowwise_bias_correction = false;  ///< Adam counts each row's own updates in `row_steps`.
  /// Each element of the incoming gradient is clamped to this magnitude before any summing.
  double max_gradient = std::numeric_limits<double>::infinity();
  /// For 16-bit weights, which otherwise round to nearest even. Adam's bfloat16 state is always
  /// rounded stochastically, since a step changes it by less than half of its last place.
  bool stochastic_rounding = true;
  uint64_t seed = 0;   ///< Rounding draws depend on seed, step, table, row and column.
  int64_t step = 1;    ///< The number of this step, from 1.
  double eta = 0.001;  ///< LARS's trust coefficient.
  double l1 = 0;       ///< FTRL. Its L2 penalty is `weight_decay`.
};

/// A batch, and the gradient of the loss with respect to its lookup.
struct BatchGradient {
  EmbeddingBatch batch;
  ConstView gradient;  ///< Shaped like the output: float32, float16 or bfloat16.
};

/// The shape of a lookup's output:
/// - pooled, [B, sum of the features' widths];
/// - pooled with `batch_sizes`, flat: by rank, then feature, then bag;
/// - not pooled, [N, width], which needs features of one width.
Dims embedding_output_shape(std::span<const EmbeddingTable> tables, const EmbeddingBatch& batch,
                            const EmbeddingOptions& options = {});

/// Looks up `batch`. `out` is float32, float16 or bfloat16, has contiguous rows and overlaps no
/// input. An empty bag gives zeros. The report is filled under `BoundsCheck::warning`.
BoundsReport embedding_forward(const Context& context, std::span<const EmbeddingTable> tables,
                               const EmbeddingBatch& batch, View out,
                               const EmbeddingOptions& options = {});

/// See plan.h. Inputs: indices, offsets, per_sample_weights. Output: out. The plan borrows the
/// tables. It serves any batch with as many bags and at most as many ids as this one: a run reads
/// the ids up to its last offset, and without pooling writes that many rows. A bad id or offset
/// throws. Planning refuses any other `bounds_check`, global decay, and a pooled padding row.
Plan plan_embedding_forward(const Context& context, std::span<const EmbeddingTable> tables,
                            const EmbeddingBatch& batch, View out,
                            const EmbeddingOptions& options = {});

/// Backward fused with the optimizer: sums each row's gradient over all its occurrences in all of
/// `gradients`, in their order, then updates the row once. Other rows are not touched.
/// Needs 32 bytes of scratch per id, and fewer than 2^32 ids per table. Tables must not overlap.
void embedding_update(const Context& context, std::span<const BatchGradient> gradients,
                      std::span<const EmbeddingTable> tables, const EmbeddingOptimizer& optimizer,
                      const EmbeddingOptions& options = {});

/// Adds the gradient of each table to the `weights` of its entry in `table_gradients`.
void embedding_dense_gradient(const Context& context, const BatchGradient& gradient,
                              std::span<const EmbeddingTable> table_gradients,
                              const EmbeddingOptions& options = {});

/// The gradient of some tables, as the rows that have one.
struct RowGradients {
  std::vector<int64_t> counts;  ///< How many rows each table has here.
  std::vector<int64_t> rows;    ///< Table by table, distinct and ascending.
  Buffer values;                ///< Their gradients in that order, as float32 with no gaps.
};

struct RowGradientOptions {
  double max_gradient = std::numeric_limits<double>::infinity();  ///< As the optimizer's.
  std::span<const int64_t> frozen_tables{};                       ///< These get no rows.
};

/// The sums that `embedding_update` would apply, for clipping them or sending them to other ranks.
/// Of the tables it reads only the shapes, names and padding rows. To apply the result, give each
/// row a bag of its own, and pass `counts` as `batch_sizes` and `values` as the gradient.
RowGradients embedding_row_gradients(const Context& context,
                                     std::span<const BatchGradient> gradients,
                                     std::span<const EmbeddingTable> tables,
                                     const EmbeddingOptions& options = {},
                                     const RowGradientOptions& gradient_options = {});

struct SampleWeightsGradientOptions {
  double max_gradient = std::numeric_limits<double>::infinity();
  /// Optional int32 or int64 [F]. Ids of a feature whose entry is zero get a zero gradient.
  ConstView feature_requires_grad{};
};

/// Writes the gradient of the per-sample weights to `out`, contiguous float32 [N].
/// It reads the tables, so call it before `embedding_update`.
void embedding_sample_weights_gradient(const Context& context,
                                       std::span<const EmbeddingTable> tables,
                                       const BatchGradient& gradient, View out,
                                       const EmbeddingOptions& options = {},
                                       const SampleWeightsGradientOptions& gradient_options = {});

/// Fills `weights` [rows, width] with uniform numbers between `low` and `high`. An element depends
/// only on `seed`, `table`, its row and its column, on every instruction set.
void embedding_initialize(const Context& context, View weights, double low, double high,
                          uint64_t seed, int64_t table = 0);

/// Zeroes some rows of each table, and of whatever state it has. `rows` has an index vector for
/// each.
void embedding_reset_rows(const Context& context, std::span<const EmbeddingTable> tables,
                          std::span<const ConstView> rows);

/// Checks `indices` and `offsets` against `rows_per_feature` [F], and in the repairing modes
/// repairs them in place. Id -1 is left alone in every mode. `feature_bag_offsets` [F + 1], if
/// given, says where each feature's bags start. The report is filled under `BoundsCheck::warning`.
BoundsReport bounds_check_indices(const Context& context, ConstView rows_per_feature, View indices,
                                  View offsets, BoundsCheck mode = BoundsCheck::fatal,
                                  ConstView feature_bag_offsets = {});

}  // namespace opsmith
