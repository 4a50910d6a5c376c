#include "ops/embedding/tables.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>
#include <vector>

namespace opsmith::ops::embedding {
namespace {

void check_rows(const Check& check, std::string_view name, const TableLabel& table,
                const View& view, const Dims& shape, std::initializer_list<DType> dtypes) {
  check.that(view.present(), "{} needs {}", table, name);
  check.that(view.shape() == shape, "{} of {} must have shape {}, got {}", name, table, shape,
             view.shape());
  if (std::ranges::count(dtypes, view.dtype()) == 0) {
    std::string allowed;
    for (const DType dtype : dtypes)
      allowed += format_text(allowed.empty() ? "{}" : " or {}", dtype);
    check.fail("{} of {} must be {}, got {}", name, table, allowed, view.dtype());
  }
  check.has_address(name, view);
  const Rows rows = rows_of(view);
  check.that(view.contiguous(1) && (rows.count <= 1 || view.stride(0) >= rows.width),
             "{} of {} must have contiguous rows that do not overlap, got strides {}", name, table,
             view.strides());
}

void check_row_steps(const Check& check, const TableLabel& label, const EmbeddingTable& table) {
  check_rows(check, "row_steps", label, table.row_steps, {table.weights.size(0)},
             {DType::int64, DType::float32});
}

void check_settings(const Check& check, const EmbeddingOptimizer& optimizer,
                    const EmbeddingOptions& options) {
  check.that(std::isfinite(optimizer.learning_rate), "learning_rate must be finite, got {}",
             optimizer.learning_rate);
  for (const auto& [name, value] : {std::pair{"eps", optimizer.eps},
                                    {"weight_decay", optimizer.weight_decay},
                                    {"max_norm", optimizer.max_norm},
                                    {"eta", optimizer.eta},
                                    {"l1", optimizer.l1}}) {
    check.that(value >= 0, "{} must not be negative, got {}", name, value);
  }
  for (const double beta : {optimizer.beta1, optimizer.beta2}) {
    check.that(beta >= 0 && beta < 1, "betas must be in [0, 1), got {}", beta);
  }
  check.that(optimizer.step >= 1, "step counts from 1, got {}", optimizer.step);
  check_max_gradient(check, optimizer.max_gradient);

  const OptimizerTraits& rule = traits_of(optimizer.kind);
  check.that(rule.takes_max_norm || optimizer.max_norm == 0, "{} has no max_norm", rule.name);
  check.that(rule.takes_l1 || optimizer.l1 == 0, "{} has no l1", rule.name);
  check.that(rule.takes_global_decay || !options.global_decay, "{} has no global decay", rule.name);
  check.that(rule.takes_rowwise_bias_correction || !optimizer.rowwise_bias_correction,
             "{} has no rowwise_bias_correction", rule.name);
  if (optimizer.weight_decay == 0) return;
  check.that(rule.weight_decay != WeightDecay::none, "{} has no weight_decay", rule.name);
  check.that(rule.weight_decay != WeightDecay::by_mode ||
                 optimizer.weight_decay_mode != WeightDecayMode::none,
             "the weight_decay of {} needs a weight_decay_mode", rule.name);
}

void check_state(const Check& check, const TableLabel& label, const EmbeddingTable& table,
                 const EmbeddingOptimizer& optimizer) {
  const OptimizerTraits& rule = traits_of(optimizer.kind);
  const auto check_array = [&](std::string_view name, const View& view, const StateArray& array) {
    if (array.shape == StateShape::none) return;
    const Dims shape =
        array.shape == StateShape::per_row ? Dims{table.weights.size(0)} : table.weights.shape();
    if (rule.narrow_state && array.shape == StateShape::per_weight)
      return check_rows(check, name, label, view, shape, {DType::float32, DType::bfloat16});
    check_rows(check, name, label, view, shape, {DType::float32});
  };
  check_array("squares", table.squares, rule.squares);
  check_array("momentum", table.momentum, rule.momentum);
  if (optimizer.rowwise_bias_correction) check_row_steps(check, label, table);
}

// Catches the likely kind of overlap, one array given twice, which two threads would race on.
void check_distinct(const Check& check, Tables tables) {
  std::vector<std::pair<const void*, int64_t>> starts;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    for (const View* view : {&tables[t].weights, &tables[t].squares, &tables[t].momentum}) {
      if (view->elements() > 0) starts.emplace_back(view->data(), t);
    }
  }
  std::ranges::sort(starts);
  for (size_t i = 1; i < starts.size(); ++i) {
    check.that(starts[i - 1].first != starts[i].first,
               "arrays of {} and {} share memory; to share a table, use feature_tables",
               TableLabel{tables, starts[i - 1].second}, TableLabel{tables, starts[i].second});
  }
}

int64_t scratch_words(Tables tables) {
  int64_t widest = 0;
  for (const EmbeddingTable& table : tables) widest = std::max(widest, table.weights.size(1));
  return RowScratch::words(widest);
}

}  // namespace

std::string to_text(const TableLabel& label) {
  return label.name.empty() ? format_text("table {}", label.index)
                            : format_text("table '{}'", label.name);
}

Shapes shapes_of(Tables tables) {
  Shapes shapes;
  shapes.reserve(tables.size());
  for (const EmbeddingTable& table : tables) {
    shapes.push_back({table.weights.size(0), table.weights.size(1), table.name, table.padding_row});
  }
  return shapes;
}

void check_shapes(const Check& check, Tables tables) {
  check.that(!tables.empty(), "there must be at least one table");
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const TableLabel label{tables, t};
    const View& weights = tables[t].weights;
    check.that(weights.rank() == 2 && weights.size(1) > 0,
               "weights of {} must have shape [rows, width] with a width of at least 1, got {}",
               label, weights.shape());
    const int64_t padding = tables[t].padding_row;
    check.that(padding == no_row || below(padding, weights.size(0)),
               "the padding row of {} is {}, but it has {} rows", label, padding, weights.size(0));
  }
}

void check_weights(const Check& check, Tables tables, const EmbeddingOptions& options) {
  check_shapes(check, tables);
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const TableLabel label{tables, t};
    const View& weights = tables[t].weights;
    check_rows(check, "weights", label, weights, weights.shape(),
               {DType::float32, DType::float16, DType::bfloat16});
    if (options.global_decay) check_row_steps(check, label, tables[t]);
  }
}

void check_max_gradient(const Check& check, double max_gradient) {
  check.that(max_gradient >= 0, "max_gradient must not be negative, got {}", max_gradient);
}

void check_trainable(const Check& check, Tables tables, const EmbeddingOptimizer& optimizer,
                     const EmbeddingOptions& options) {
  check_settings(check, optimizer, options);
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    check_state(check, {tables, t}, tables[t], optimizer);
  }
  check_distinct(check, tables);
}

float checked_range(const View& weights, double low, double high) {
  const Check check("embedding_initialize");
  const EmbeddingTable only{.weights = weights};
  check_weights(check, {&only, 1}, {});
  const auto range = static_cast<float>(high - low);
  check.that(std::isfinite(range) && range >= 0, "[{}, {}] is not a finite range", low, high);
  return range;
}

int64_t RowScratches::bytes(Tables tables, int workers) {
  return scratch_words(tables) * workers * static_cast<int64_t>(sizeof(float) + sizeof(uint32_t));
}

RowScratches::RowScratches(Tables tables, int workers, Scratch& scratch)
    : words_(scratch_words(tables)),
      values_(scratch.take<float>(words_ * workers)),
      random_(scratch.take<uint32_t>(words_ * workers)) {}

RowScratch RowScratches::operator[](int worker) const {
  return {values_ + worker * words_, random_ + worker * words_};
}

}  // namespace opsmith::ops::embedding
