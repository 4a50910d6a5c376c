#include "opsmith/embedding.h"

#include <tuple>

#include "bridge.h"
#include "embedding/arguments.h"
#include "embedding/gpu_steps.h"
#include "placement.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

class TableList : public std::vector<EmbeddingTable> {
 public:
  TableList(const Check& check, View (*view)(const Tensor&), const Tensors& weights,
            std::string_view names, const Ints& padding_rows)
      : vector(weights.size()), check_(check), view_(view) {
    fill("weights", &EmbeddingTable::weights, weights);
    for (EmbeddingTable& table : *this) table.name = take_word(names);
    check_count("padding_rows", padding_rows.size());
    for (size_t t = 0; t < padding_rows.size(); ++t) (*this)[t].padding_row = padding_rows[t];
  }

  /// `tensors` has one entry per table, or none.
  void fill(std::string_view name, View EmbeddingTable::* member, const Tensors& tensors) {
    check_count(name, tensors.size());
    for (size_t t = 0; t < tensors.size(); ++t) (*this)[t].*member = view_(tensors[t]);
  }

 private:
  void check_count(std::string_view name, size_t count) const {
    check_.that(count == 0 || count == size(), "{} has {} entries for {} tables", name, count,
                size());
  }

  Check check_;
  View (*view_)(const Tensor&);
};

template <class On>
Tensor forward(const Tensors& weights, const Tensor& indices, const Tensor& offsets,
               const OptionalTensor& per_sample_weights, const Ints& batch_sizes,
               const std::string& pooling, const Ints& feature_tables,
               const std::string& bounds_check, const std::string& names,
               std::optional<ScalarType> output_dtype, const std::optional<Tensors>& row_steps,
               const OptionalTensor& global_decay, const Ints& padding_rows) {
  const Check check("embedding_forward");
  const On on(check, weights, indices, offsets, per_sample_weights, row_steps);
  on.require_on_cpu("global_decay", global_decay);
  TableList tables(check, borrowed_view_of, weights, names, padding_rows);
  if (row_steps) tables.fill("row_steps", &EmbeddingTable::row_steps, *row_steps);
  const auto options = parse_options(check, pooling, feature_tables, bounds_check, global_decay);
  const EmbeddingBatch batch{view_of(indices), view_of(offsets), view_of(per_sample_weights),
                             batch_sizes};
  Tensor out = on.new_tensor(embedding_output_shape(tables, batch, options),
                             output_dtype.value_or(ScalarType::Float));
  warn_of(embedding_forward(on.executor(), tables, batch, mutable_view_of(out), options));
  return out;
}

template <class On>
Tensor sample_weights_gradient(const Tensor& gradient, const Tensors& weights,
                               const Tensor& indices, const Tensor& offsets,
                               const Ints& batch_sizes, const std::string& pooling,
                               const Ints& feature_tables, const std::string& bounds_check,
                               const std::string& names,
                               const OptionalTensor& feature_requires_grad,
                               std::optional<double> max_gradient,
                               const std::optional<Tensors>& row_steps,
                               const OptionalTensor& global_decay, const Ints& padding_rows) {
  const Check check("embedding_sample_weights_gradient");
  const On on(check, weights, gradient, indices, offsets, feature_requires_grad, row_steps);
  on.require_on_cpu("global_decay", global_decay);
  TableList tables(check, borrowed_view_of, weights, names, padding_rows);
  if (row_steps) tables.fill("row_steps", &EmbeddingTable::row_steps, *row_steps);
  Tensor out = on.new_tensor({indices.numel()}, ScalarType::Float);
  embedding_sample_weights_gradient(
      on.executor(), tables,
      {{view_of(indices), view_of(offsets), {}, batch_sizes}, view_of(gradient)},
      mutable_view_of(out),
      parse_options(check, pooling, feature_tables, bounds_check, global_decay),
      {limit_of(max_gradient), view_of(feature_requires_grad)});
  return out;
}

template <class On>
void dense_gradient(const Tensors& table_gradients, const Tensor& gradient, const Tensor& indices,
                    const Tensor& offsets, const OptionalTensor& per_sample_weights,
                    const Ints& batch_sizes, const std::string& pooling, const Ints& feature_tables,
                    const std::string& bounds_check, const std::string& names,
                    const Ints& padding_rows) {
  const Check check("embedding_dense_gradient");
  const On on(check, table_gradients, gradient, indices, offsets, per_sample_weights);
  embedding_dense_gradient(
      on.executor(),
      {{view_of(indices), view_of(offsets), view_of(per_sample_weights), batch_sizes},
       view_of(gradient)},
      TableList(check, mutable_view_of, table_gradients, names, padding_rows),
      parse_options(check, pooling, feature_tables, bounds_check, std::nullopt));
}

void take_step(const OnCpu& /*on*/, const Tensor& step, std::span<const BatchGradient> gradients,
               const TableList& tables, const EmbeddingOptimizer& optimizer,
               const EmbeddingOptions& options) {
  embedding_update(torch_context(), gradients, tables, optimizer, options);
  *mutable_view_of(step).as<int64_t>() = optimizer.step;
}

template <class On>
void update(const Tensors& weights, const Tensors& squares, const Tensors& momentum,
            const Tensors& row_steps, const Tensor& step, const Tensors& gradients,
            const Tensors& indices, const Tensors& offsets,
            const std::vector<OptionalTensor>& per_sample_weights,
            const std::vector<OptionalTensor>& batch_sizes, const std::string& pooling,
            const Ints& feature_tables, const std::string& bounds_check, const std::string& names,
            const std::string& optimizer, const Tensor& learning_rate, double eps, double beta1,
            double beta2, double weight_decay, const std::string& weight_decay_mode,
            double max_norm, bool rowwise_bias_correction, std::optional<double> max_gradient,
            const OptionalTensor& rounding_seed, const OptionalTensor& global_decay,
            const Ints& padding_rows, double eta, double l1) {
  const Check check("embedding_update");
  const On on(check, weights, squares, momentum, row_steps, gradients, indices, offsets,
              per_sample_weights);
  on.require_on_cpu("step", step);
  on.require_on_cpu("batch_sizes", batch_sizes);
  on.require_on_cpu("learning_rate", learning_rate);
  on.require_on_cpu("rounding_seed", rounding_seed);
  on.require_on_cpu("global_decay", global_decay);
  TableList tables(check, mutable_view_of, weights, names, padding_rows);
  tables.fill("squares", &EmbeddingTable::squares, squares);
  tables.fill("momentum", &EmbeddingTable::momentum, momentum);
  tables.fill("row_steps", &EmbeddingTable::row_steps, row_steps);
  const EmbeddingOptimizer settings = parse_optimizer(
      check, step, optimizer, learning_rate, eps, beta1, beta2, weight_decay, weight_decay_mode,
      max_norm, rowwise_bias_correction, max_gradient, eta, l1, rounding_seed);
  take_step(
      on, step, zip_batches(check, gradients, indices, offsets, per_sample_weights, batch_sizes),
      tables, settings, parse_options(check, pooling, feature_tables, bounds_check, global_decay));
}

// Returns the rows, their gradients, and how many rows each table has.
std::tuple<Tensor, Tensor, Ints> row_gradients(
    const Tensors& weights, const Tensors& gradients, const Tensors& indices,
    const Tensors& offsets, const std::vector<OptionalTensor>& per_sample_weights,
    const std::vector<OptionalTensor>& batch_sizes, const std::string& pooling,
    const Ints& feature_tables, const std::string& bounds_check, const std::string& names,
    const Ints& padding_rows, std::optional<double> max_gradient, const Ints& frozen_tables) {
  const Check check("embedding_row_gradients");
  const auto sums = std::make_shared<RowGradients>(embedding_row_gradients(
      torch_context(),
      zip_batches(check, gradients, indices, offsets, per_sample_weights, batch_sizes),
      TableList(check, borrowed_view_of, weights, names, padding_rows),
      parse_options(check, pooling, feature_tables, bounds_check, std::nullopt),
      {limit_of(max_gradient), frozen_tables}));
  const ConstView values(sums->values.data<float>(),
                         {sums->values.bytes() / size_of(DType::float32)});
  return {tensor_over(sums->rows, ScalarType::Long, sums),
          tensor_over(values, ScalarType::Float, sums), sums->counts};
}

template <class On>
void initialize(const Tensor& weights, double low, double high, int64_t seed, int64_t table) {
  const On on(Check("embedding_initialize"), weights);
  embedding_initialize(on.executor(), mutable_view_of(weights), low, high, seed, table);
}

void check_bounds(const Tensor& rows_per_feature, const Tensor& indices, const Tensor& offsets,
                  const std::string& bounds_check, const Tensor& warning,
                  const OptionalTensor& feature_bag_offsets) {
  const Check check("bounds_check_indices");
  const BoundsCheck mode = parse_bounds_check(check, bounds_check);
  const View counter = mutable_view_of(warning);
  check.output("warning", counter, DType::int64, {1});
  const BoundsReport report =
      bounds_check_indices(torch_context(), view_of(rows_per_feature), mutable_view_of(indices),
                           mutable_view_of(offsets), mode, view_of(feature_bag_offsets));
  if (mode == BoundsCheck::warning) *counter.as<int64_t>() = report.violations;
  warn_of(report);
}

/// For each optimizer in turn: its name, and the key and the shape of each of its three arrays of
/// state. python/opsmith/optim.py reads it.
std::vector<std::string> optimizer_states() {
  std::vector<std::string> fields;
  for (const auto& [kind, traits] : ops::embedding::all_optimizers()) {
    fields.emplace_back(traits.name);
    for (const StateArray& array : {traits.squares, traits.momentum, traits.row_steps}) {
      fields.emplace_back(array.key);
      fields.emplace_back(array.shape == StateShape::per_row ? "per_row" : "");
    }
  }
  return fields;
}

const Family embedding_family{
    bind<forward<OnCpu>, forward<OnGpu>>(
        "embedding_forward(Tensor[] weights, Tensor indices, Tensor offsets, "
        "Tensor? per_sample_weights=None, SymInt[] batch_sizes=[], str pooling='sum', "
        "int[] feature_tables=[], str bounds_check='fatal', str names='', "
        "ScalarType? output_dtype=None, Tensor[]? row_steps=None, Tensor? global_decay=None, int[] "
        "padding_rows=[]) "
        "-> Tensor"),
    bind<sample_weights_gradient<OnCpu>, sample_weights_gradient<OnGpu>>(
        "embedding_sample_weights_gradient(Tensor gradient, Tensor[] weights, Tensor indices, "
        "Tensor offsets, SymInt[] batch_sizes=[], str pooling='sum', int[] feature_tables=[], "
        "str bounds_check='fatal', str names='', Tensor? feature_requires_grad=None, "
        "float? max_gradient=None, Tensor[]? row_steps=None, Tensor? global_decay=None, int[] "
        "padding_rows=[]) -> Tensor"),
    bind<dense_gradient<OnCpu>, dense_gradient<OnGpu>>(
        "embedding_dense_gradient(Tensor(a!)[] table_gradients, Tensor gradient, Tensor indices, "
        "Tensor offsets, Tensor? per_sample_weights=None, SymInt[] batch_sizes=[], "
        "str pooling='sum', int[] feature_tables=[], str bounds_check='fatal', str names='', "
        "int[] padding_rows=[]) -> ()"),
    bind<update<OnCpu>, update<OnGpu>>(
        "embedding_update(Tensor(a!)[] weights, Tensor(b!)[] squares, Tensor(c!)[] momentum, "
        "Tensor(d!)[] row_steps, Tensor(e!) step, Tensor[] gradients, Tensor[] indices, "
        "Tensor[] offsets, Tensor?[] per_sample_weights, Tensor?[] batch_sizes, str pooling, "
        "int[] feature_tables, str bounds_check, str names, str optimizer, Tensor learning_rate, "
        "float eps=1e-08, float beta1=0.9, float beta2=0.999, float weight_decay=0.0, "
        "str weight_decay_mode='none', float max_norm=0.0, bool rowwise_bias_correction=False, "
        "float? max_gradient=None, Tensor? rounding_seed=None, Tensor? global_decay=None, int[] "
        "padding_rows=[], float eta=0.001, float l1=0.0) -> ()"),
    bind<row_gradients>(
        "_embedding_row_gradients(Tensor[] weights, Tensor[] gradients, Tensor[] indices, "
        "Tensor[] offsets, Tensor?[] per_sample_weights, Tensor?[] batch_sizes, str pooling, "
        "int[] feature_tables, str bounds_check, str names, int[] padding_rows, "
        "float? max_gradient, int[] frozen_tables) -> (Tensor, Tensor, int[])"),
    bind<initialize<OnCpu>, initialize<OnGpu>>(
        "embedding_initialize(Tensor(a!) weights, float low, float high, int seed, int table=0) "
        "-> ()"),
    bind<check_bounds>(
        "bounds_check_indices(Tensor rows_per_feature, Tensor(a!) indices, Tensor(b!) offsets, "
        "str bounds_check, Tensor(c!) warning, Tensor? feature_bag_offsets=None) -> ()"),
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) { m.def("_optimizer_states() -> str[]"); }
STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_optimizer_states", TORCH_BOX(&optimizer_states));
}

}  // namespace opsmith::bindings
