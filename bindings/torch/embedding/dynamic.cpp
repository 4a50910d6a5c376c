// The operators behind `opsmith.nn.DynamicEmbedding`. Its rows move as they grow, so Python never
// sees them as tensors, and each operator finds them through a handle.

#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <tuple>

#include "embedding/arguments.h"
#include "handles.h"
#include "ops/common/bytes.h"
#include "ops/embedding/tables.h"
#include "opsmith/dynamic_embedding.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

struct SharedTables {
  explicit SharedTables(DynamicEmbedding created) : module(std::move(created)) {}

  DynamicEmbedding module;
  std::shared_mutex mutex;
};

Handles<std::unique_ptr<SharedTables>>& dynamic_modules() {
  static Handles<std::unique_ptr<SharedTables>> handles("a dynamic embedding");
  return handles;
}

/// A module, for as long as a lock of this kind is held on it.
template <class Lock>
class LockedTables {
 public:
  explicit LockedTables(const Tensor& handle)
      : shared_(dynamic_modules()[handle]), lock_((*shared_)->mutex) {}
  DynamicEmbedding* operator->() const { return &(*shared_)->module; }

 private:
  std::shared_ptr<std::unique_ptr<SharedTables>> shared_;
  Lock lock_;
};
using ReadTables = LockedTables<std::shared_lock<std::shared_mutex>>;
using WrittenTables = LockedTables<std::unique_lock<std::shared_mutex>>;

const Check dynamic_check("DynamicEmbedding");

/// The tensor holds the rows for as long as it exists.
Tensor tensor_of_rows(const BatchRows& rows) {
  return tensor_over(rows.view(), ScalarType::Int, std::make_shared<BatchRows>(rows));
}

// `limits` has five numbers for each table, with -1 for an absent one. The dtypes come as tensors.
Tensor create_dynamic(const Tensor& like_weights, const Tensor& like_state,
                      const std::string& names, const Ints& limits, const std::string& eviction,
                      double init_range, int64_t seed, const std::string& optimizer,
                      bool row_steps) {
  const auto optional = [](int64_t value) {
    return value < 0 ? std::nullopt : std::optional(value);
  };
  const auto policy = choose<Eviction>(dynamic_check, "eviction", eviction,
                                       {{"lru", Eviction::lru}, {"lfu", Eviction::lfu}});
  std::vector<DynamicTableOptions> tables;
  std::string_view words = names;
  for (size_t i = 0; i + 5 <= limits.size(); i += 5) {
    tables.push_back({.name = std::string(take_word(words)),
                      .width = limits[i],
                      .max_rows = optional(limits[i + 1]),
                      .eviction = policy,
                      .min_count = limits[i + 2],
                      .count_capacity = limits[i + 3],
                      .expire_after = optional(limits[i + 4])});
  }
  return dynamic_modules().add(std::make_unique<SharedTables>(DynamicEmbedding(
      tables, {view_of(like_weights).dtype(), init_range, static_cast<uint64_t>(seed),
               ops::embedding::optimizer_named(dynamic_check, optimizer),
               view_of(like_state).dtype(), row_steps})));
}

Tensor admit_dynamic(const Tensor& handle, const Tensor& ids, const Tensor& offsets,
                     const OptionalTensor& per_sample_weights, const Ints& batch_sizes,
                     const Ints& feature_tables, const Tensor& step, const OptionalTensor& uses,
                     const Ints& frozen_tables) {
  return tensor_of_rows(WrittenTables(handle)->admit(
      torch_context(), {view_of(ids), view_of(offsets), view_of(per_sample_weights), batch_sizes},
      {.feature_tables = feature_tables},
      {scalar_of<int64_t>(dynamic_check, "step", step), view_of(uses), frozen_tables}));
}

// Returns the output, and the rows unless they were given. Finding them under the same lock keeps
// another thread's eviction from coming in between.
std::tuple<Tensor, OptionalTensor> look_up_dynamic(
    const Tensor& handle, const Tensor& indices, const Tensor& offsets,
    const OptionalTensor& per_sample_weights, const Ints& batch_sizes, const std::string& pooling,
    const Ints& feature_tables, bool are_rows, ScalarType output_dtype,
    const OptionalTensor& global_decay) {
  const ReadTables module(handle);
  const auto options =
      parse_options(dynamic_check, pooling, feature_tables, "ignore", global_decay);
  EmbeddingBatch batch{view_of(indices), view_of(offsets), view_of(per_sample_weights),
                       batch_sizes};
  OptionalTensor rows;
  if (!are_rows) {
    rows = tensor_of_rows(module->find(torch_context(), batch, options));
    batch.indices = view_of(rows);
  }
  const auto tables = module->tables();
  Tensor out = new_tensor(embedding_output_shape(tables, batch, options), output_dtype);
  embedding_forward(torch_context(), tables, batch, mutable_view_of(out), options);
  return {out, rows};
}

Tensor dynamic_scales_gradient(const Tensor& handle, const Tensor& gradient, const Tensor& rows,
                               const Tensor& offsets, const Ints& batch_sizes,
                               const std::string& pooling, const Ints& feature_tables,
                               const OptionalTensor& feature_requires_grad,
                               std::optional<double> max_gradient,
                               const OptionalTensor& global_decay) {
  const ReadTables module(handle);
  Tensor out = new_tensor({rows.numel()}, ScalarType::Float);
  embedding_sample_weights_gradient(
      torch_context(), module->tables(),
      {{view_of(rows), view_of(offsets), {}, batch_sizes}, view_of(gradient)}, mutable_view_of(out),
      parse_options(dynamic_check, pooling, feature_tables, "ignore", global_decay),
      {limit_of(max_gradient), view_of(feature_requires_grad)});
  return out;
}

void update_dynamic(const Tensor& handle, const Tensor& step, const Tensors& gradients,
                    const Tensors& rows, const Tensors& offsets,
                    const std::vector<OptionalTensor>& per_sample_weights,
                    const std::vector<OptionalTensor>& batch_sizes, const std::string& pooling,
                    const Ints& feature_tables, const std::string& optimizer,
                    const Tensor& learning_rate, double eps, double beta1, double beta2,
                    double weight_decay, const std::string& weight_decay_mode, double max_norm,
                    bool rowwise_bias_correction, std::optional<double> max_gradient, double eta,
                    double l1, const OptionalTensor& rounding_seed,
                    const OptionalTensor& global_decay) {
  const WrittenTables module(handle);
  const EmbeddingOptimizer settings = parse_optimizer(
      dynamic_check, step, optimizer, learning_rate, eps, beta1, beta2, weight_decay,
      weight_decay_mode, max_norm, rowwise_bias_correction, max_gradient, eta, l1, rounding_seed);
  embedding_update(
      torch_context(),
      zip_batches(dynamic_check, gradients, rows, offsets, per_sample_weights, batch_sizes),
      module->tables(), settings,
      parse_options(dynamic_check, pooling, feature_tables, "ignore", global_decay));
  *mutable_view_of(step).as<int64_t>() = settings.step;
}

Ints dynamic_statistics(const Tensor& handle, int64_t table) {
  const DynamicTableStatistics found = ReadTables(handle)->statistics(table);
  return {found.rows,        found.admissions, found.evictions,
          found.expirations, found.waiting,    found.map_bytes};
}

Tensor dynamic_ids(const Tensor& handle, int64_t table) {
  return tensor_of_ids(ReadTables(handle)->ids(table));
}

// A table's state travels as a list: these six, its counters, and the arrays that its rows have.
constexpr std::array state_lists{&DynamicTableState::ids,        &DynamicTableState::scores,
                                 &DynamicTableState::last_steps, &DynamicTableState::free_rows,
                                 &DynamicTableState::waiting,    &DynamicTableState::free_waiting};

Tensors save_dynamic(const Tensor& handle, int64_t table) {
  const ReadTables module(handle);
  const auto [rows, free_rows, waiting, free_waiting] = module->state_sizes(table);
  const std::array<Dims, 6> shapes{
      {{rows}, {rows}, {rows}, {free_rows}, {waiting, 3}, {free_waiting}}};
  Tensors tensors;
  DynamicTableState state;
  const auto add = [&](const Dims& shape, DType dtype) {
    return mutable_view_of(tensors.emplace_back(new_tensor(shape, dtype)));
  };
  for (size_t i = 0; i < shapes.size(); ++i) state.*state_lists[i] = add(shapes[i], DType::int64);
  const View counters = add({5}, DType::int64);
  const EmbeddingTable own = module->tables()[table];
  for (const auto array : ops::embedding::table_arrays) {
    const View& like = own.*array;
    if (like.present()) state.rows.*array = add(with_trailing({rows}, like), like.dtype());
  }
  module->save(torch_context(), table, state);
  std::memcpy(counters.data(), &state.counters, sizeof(state.counters));
  return tensors;
}

void restore_dynamic(const Tensor& handle, int64_t table, const Tensors& tensors) {
  const WrittenTables module(handle);
  module->state_sizes(table);  // This checks the table's number.
  size_t taken = 0;
  const auto next = [&] {
    dynamic_check.that(taken < tensors.size(), "{} tensors are too few for a state", taken);
    return borrowed_view_of(tensors[taken++]);
  };
  DynamicTableState state;
  for (const auto list : state_lists) state.*list = next();
  const View counters = next();
  dynamic_check.output("counters", counters, DType::int64, {5});
  const auto* numbers = counters.as<int64_t>();
  state.counters = {numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]};
  const EmbeddingTable own = module->tables()[table];
  for (const auto array : ops::embedding::table_arrays) {
    if ((own.*array).present()) state.rows.*array = next();
  }
  module->restore(torch_context(), table, state);
}

// Returns the fields of `ShardedIds`. Of `weights` it reads only the shapes.
std::tuple<Tensor, Tensor, Tensor, Tensor> sort_into_shards(
    const Tensors& weights, const Tensor& ids, const Tensor& offsets,
    const OptionalTensor& per_sample_weights, const Ints& batch_sizes, const Ints& feature_tables,
    int64_t shards) {
  std::vector<EmbeddingTable> tables;
  for (const Tensor& table : weights) tables.push_back({borrowed_view_of(table)});
  const auto found = std::make_shared<ShardedIds>(
      shard_ids(torch_context(), tables,
                {view_of(ids), view_of(offsets), view_of(per_sample_weights), batch_sizes}, shards,
                {.feature_tables = feature_tables}));
  return {tensor_over(found->counts, ScalarType::Long, found),
          tensor_over(found->ids, ScalarType::Long, found),
          tensor_over(found->uses, ScalarType::Int, found),
          tensor_over(found->places, ScalarType::Int, found)};
}

Tensor shards_of_ids(const Tensor& ids, int64_t shards) {
  const ConstView given = view_of(ids);
  dynamic_check.output("ids", given, DType::int64, {given.elements()});
  Tensor out = new_tensor(given.shape(), ScalarType::Int);
  std::ranges::transform(given.as<int64_t>(), given.as<int64_t>() + given.elements(),
                         mutable_view_of(out).as<int32_t>(),
                         [&](int64_t id) { return static_cast<int32_t>(shard_of(id, shards)); });
  return out;
}

const Family dynamic_family{
    bind<create_dynamic>(
        "_dynamic_create(Tensor like_weights, Tensor like_state, str names, int[] limits, "
        "str eviction, float init_range, int seed, str optimizer, bool row_steps) -> Tensor"),
    bind<admit_dynamic>(
        "_dynamic_admit(Tensor handle, Tensor ids, Tensor offsets, Tensor? per_sample_weights, "
        "int[] batch_sizes, int[] feature_tables, Tensor step, Tensor? uses, int[] frozen_tables) "
        "-> Tensor"),
    bind<look_up_dynamic>("_dynamic_lookup(Tensor handle, Tensor indices, Tensor offsets, Tensor? "
                          "per_sample_weights, "
                          "int[] batch_sizes, str pooling, int[] feature_tables, bool are_rows, "
                          "ScalarType output_dtype, Tensor? global_decay) -> (Tensor, Tensor?)"),
    bind<dynamic_scales_gradient>(
        "_dynamic_sample_weights_gradient(Tensor handle, Tensor gradient, Tensor rows, "
        "Tensor offsets, int[] batch_sizes, str pooling, int[] feature_tables, "
        "Tensor? feature_requires_grad, float? max_gradient, Tensor? global_decay) -> Tensor"),
    bind<update_dynamic>(
        "_dynamic_update(Tensor handle, Tensor(a!) step, Tensor[] gradients, Tensor[] rows, "
        "Tensor[] offsets, Tensor?[] per_sample_weights, Tensor?[] batch_sizes, str pooling, "
        "int[] feature_tables, str optimizer, Tensor learning_rate, float eps, float beta1, "
        "float beta2, float weight_decay, str weight_decay_mode, float max_norm, "
        "bool rowwise_bias_correction, float? max_gradient, float eta, float l1, "
        "Tensor? rounding_seed, Tensor? global_decay) -> ()"),
    bind<dynamic_statistics>("_dynamic_statistics(Tensor handle, int table) -> int[]"),
    bind<dynamic_ids>("_dynamic_ids(Tensor handle, int table) -> Tensor"),
    bind<save_dynamic>("_dynamic_save(Tensor handle, int table) -> Tensor[]"),
    bind<restore_dynamic>("_dynamic_restore(Tensor handle, int table, Tensor[] state) -> ()"),
    bind<sort_into_shards>(
        "_shard_ids(Tensor[] weights, Tensor ids, Tensor offsets, Tensor? per_sample_weights, "
        "int[] batch_sizes, int[] feature_tables, int shards) -> (Tensor, Tensor, Tensor, Tensor)"),
    bind<shards_of_ids>("_shard_of(Tensor ids, int shards) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings
