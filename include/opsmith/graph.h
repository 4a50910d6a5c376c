#pragma once

// A model as a list of nodes. Each node makes one value from earlier ones, and a value's sizes may
// depend on those of the inputs. program.h turns a graph into something that runs, and
// docs/programs.md has an example.

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "opsmith/conv.h"
#include "opsmith/elementwise.h"
#include "opsmith/embedding.h"
#include "opsmith/size.h"
#include "opsmith/table.h"

namespace opsmith {

/// The number of the node that makes it.
using Value = int32_t;
/// It stands for an optional input that is left out.
inline constexpr Value no_value = -1;

using Shape = std::vector<Size>;

/// Each comment lists a node's inputs, with the optional ones in brackets, and names the fields of
/// `Node` that it reads. Values are float32 unless it says otherwise. Axes count from 0.
enum class Op : uint8_t {
  input,     ///< Of a `dtype`, with the shape `sizes`.
  constant,  ///< It holds `constant`.
  size,      ///< The one of `sizes`, as an int64 with no axes.
  arange,    ///< The int64 from 0 up to the one of `sizes`.

  // These take any type. The first four move nothing, except a reshape that strides cannot express.
  reshape,  ///< x. To `sizes`.
  permute,  ///< x. Axis i is the old `axes[i]`.
  slice,    ///< x. Along `axis`, `sizes[1]` elements from `sizes[0]` on, which are `step` apart.
  expand,   ///< x. It is broadcast to `sizes`.
  concat,   ///< Any number of values, along `axis`.
  pad,      ///< x, a value with no axes. `sizes` has the padding before each axis, then after each.
  gather,   ///< x, indices. Along `axis`, as the function `gather`.
  /// x, indices, values. It is x with the values put at the indices along `axis`, in order, as by
  /// `torch.scatter`. With `accumulates` they are added.
  scatter,
  /// x, of bool. It gives x, and fails the run with `message` unless all of it is true. It runs
  /// even if nothing reads it.
  check,

  // These also take float64, integers and bool.
  map,     ///< Up to seven values, which broadcast, and go through `steps`. The last is the result.
  reduce,  ///< x. By `fold`, along `axes`, which stay with a size of 1.
  scan,    ///< x. The running sum or product, by `fold`, along `axis`.
  /// x. The first `sizes[0]` of the int64 positions that sort it along `axis`, stably, with NaN
  /// greatest. See `descending`.
  sort,
  matmul,  ///< a [..., m, k], b [..., k, n], of float32 or float64. The leading axes broadcast.

  /// table [rows, n] of float32, float16 or bfloat16, ids [count], offsets [bags + 1], [factors
  /// [count]]. Row b is the sum of the rows, times their factors, that the ids from offsets[b] up
  /// to offsets[b + 1] name. See `padding_row`.
  pool_rows,
  /// ids [count], [bags], [factors [count]]. It looks up a batch of embedding.h in the graph's
  /// tables, and gives a row of `sizes[0]` columns for each sample, or without pooling for each id.
  /// `bags` are the batch's offsets, and one feature without pooling needs none. See the fields
  /// from `features` on.
  embedding,
  interaction,  ///< dense [samples, width], sparse [samples, features, width]. See dense.h.
  /// query, key, value, offsets, as for the function of this name. See `causal` and `scale`.
  jagged_attention,
  /// The same four, [num_targets]. `scale` is alpha, and `sizes` are the four lengths of
  /// `HstuOptions`, in its order. See `causal`.
  hstu_attention,

  // Weights and biases are constants, or are made from constants alone.
  lookup,  ///< weights [rows, n], ids of any shape. It gives those rows. See `weight_format`.
  /// x [..., k], weights [n, k], [bias], [residual]. See the fields from `activation` on.
  linear,
  /// x [batch, channels, height, width] or [batch, channels, length], weights as for `convolve`,
  /// [bias], [residual]. See `window`, `groups`, and the fields from `activation` on.
  convolution,
  max_pool,      ///< x [batch, channels, height, width]. See `window` and `ceil_mode`.
  average_pool,  ///< The same, and see `count_padding`.
  resize,        ///< Such images, bilinearly, to the two `sizes`. See `align_corners`.
  softmax,       ///< x. Along `axis`.
  normalize,     ///< x, [weight], [bias], [residual]. See `norm`, `epsilon` and `groups`.
  attention,     ///< query, key, value, [mask]. Its fields are as in `AttentionOptions`.
  rotary,        ///< x, cos, sin. See `interleaved`.
  /// x [tokens, 1 or picks, k], weights [experts * n, k], choices [tokens, picks]. Each pick's row
  /// is multiplied by the weights of the expert that it names. `groups` counts the experts. See
  /// `quantize_input`.
  experts,

  // These run only in a language model: see language_model.h.
  /// query [tokens, heads, width], key, value. The keys and values, which may have fewer heads, are
  /// added to the cache, and each query attends to its own sequence up to itself. `sizes[0]` is how
  /// many keys it sees, or zero for all. See `scale` and `soft_cap`.
  cached_attention,
  all_reduce,  ///< x. Its sum over the ranks that share the model.
};

/// What a step of a map computes. Its operands have one type, which is also the result's, except
/// where a comment says otherwise.
enum class Function : uint8_t {
  // Of one operand.
  cast,  ///< To the step's `dtype`. Only this one takes or gives float16 and bfloat16.
  abs,
  neg,
  square,
  // Of one float.
  sqrt,
  rsqrt,
  clamp,       ///< To the step's `bounds`.
  leaky_relu,  ///< These two take the step's `alpha`.
  elu,
  hardsigmoid,
  hardswish,
  sigmoid,
  silu,
  tanh,
  round,
  trunc,
  ceil,
  floor,
  gelu,
  gelu_tanh,
  exp,
  log,
  erf,
  expm1,
  log1p,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  asinh,
  acosh,
  atanh,
  // Of two floats.
  div,
  atan2,
  // Of two operands. Integers wrap, and dividing one by zero is an error.
  add,
  sub,
  mul,
  minimum,
  maximum,
  pow,
  floor_div,
  trunc_div,
  remainder,  ///< It has the divisor's sign, and `fmod` the dividend's.
  fmod,
  // Of two integers.
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  check_index,  ///< It gives a, and fails unless 0 <= a < b.
  // These give bool.
  equal,
  not_equal,
  less,
  less_equal,
  where,  ///< A bool, then the results for true and for false.
};

struct Step {
  Function function = Function::cast;
  /// Each is the position of one of the node's inputs, or their count plus that of an earlier step.
  std::vector<int32_t> operands{};
  DType dtype = DType::float32;
  Clamp bounds{};
  float alpha = 1;

  bool operator==(const Step&) const = default;
};

/// A NaN wins a comparison. The last two take one axis, and give the first position, as int64.
enum class Fold : uint8_t { sum, mean, min, max, product, argmin, argmax };

/// An array, or a float32 matrix that is stored in some number format.
struct Constant {
  ConstView array{};
  std::optional<ConstScaledMatrix> matrix{};
  /// It keeps the memory alive. Without one, the memory must last until the program is made.
  std::shared_ptr<const void> owner{};
  /// If this is set, the arrays have no addresses, and it gives the same constant with them.
  /// Weights are then read one at a time as they are packed, so a model is never in memory twice.
  std::function<Constant(const Context&)> load{};
};

/// How to quantize a layer's float32 weights, in the terms of `ScaledMatrix`.
struct WeightFormat {
  NumberFormat format = NumberFormat::int8;
  DType scale_dtype = DType::float32;
  int64_t block_rows = 1;
  int64_t block_columns = 0;
  bool offsets = false;
  int64_t zero_point = 0;

  bool operator==(const WeightFormat&) const = default;
};

/// What an embedding node does with one key of its batch, which has a bag for each sample.
struct Feature {
  int64_t table = 0;  ///< Among the graph's tables.
  int64_t key = 0;
  /// If it is `none`, all the node's features have that, are equally wide, and take each key in
  /// turn.
  Pooling pooling = Pooling::sum;
  /// An id that a pooled bag leaves out, also from the length of a mean.
  std::optional<int64_t> padding_id{};

  bool operator==(const Feature&) const = default;
};

/// What becomes of an id that is not below its table's `id_count`.
enum class BadIds : uint8_t {
  refused,
  pruned,    ///< Id -1 adds nothing, as in serving.h. The others are refused.
  repaired,  ///< As under `BoundsCheck::ignore`.
};

struct Node {
  Op op = Op::input;
  std::vector<Value> inputs{};
  std::string name{};  ///< For errors, profiles and calibration.

  DType dtype = DType::float32;
  std::shared_ptr<const Constant> constant{};
  Shape sizes{};
  std::vector<int64_t> axes{};
  int64_t axis = 0;
  int64_t step = 1;
  std::vector<Step> steps{};
  Fold fold = Fold::sum;
  bool accumulates = false;
  bool descending = false;
  int64_t padding_row = -1;  ///< An id that adds nothing, unless it is -1.
  std::string message{};

  std::vector<Feature> features{};  ///< In the order of the result's columns.
  int64_t keys = 1;
  bool by_lengths = false;  ///< Whether each bag is given by its length, instead of by offsets.
  BadIds bad_ids = BadIds::refused;

  Window window{};
  int64_t groups = 1;
  bool transposed = false;  ///< These two are as in `Convolution`.
  std::array<int64_t, 2> output_padding{0, 0};
  bool ceil_mode = false;
  bool count_padding = true;
  bool align_corners = false;

  Norm norm = Norm::layer;
  float epsilon = 1e-5F;
  bool causal = false;
  std::optional<float> scale{};
  bool keeps_nans = false;
  bool interleaved = false;
  float soft_cap = 0;  ///< Unless it is zero, a score becomes soft_cap * tanh(score / soft_cap).

  /// These five are as in `LinearOptions`. Only a linear node can be gated.
  Activation activation = Activation::none;
  Clamp clamp{};
  bool gated = false;
  bool quantize_input = false;
  bool scales_by_block = false;
  bool summed = false;  ///< Whether a linear node is fused with an `all_reduce` of its result.
  /// Float32 weights get it once norms have been folded into them.
  std::optional<WeightFormat> weight_format{};

  /// Rounds a float32 result to uint8 codes, which is how it is then stored. Every reader sees the
  /// numbers that they stand for, and a layer with `quantize_input` multiplies them as they are.
  std::optional<Quantization> codes{};

  bool operator==(const Node&) const = default;
};

struct ValueType {
  DType dtype = DType::float32;
  Shape shape{};
  std::optional<Quantization> codes{};
};

/// How many ids the keys [first, end) of a batch have. It is a sum over some of an input, which is
/// a vector of int32 or int64 with the lengths of `keys` keys, equally many for each.
struct IdCount {
  int64_t input = 0;  ///< Its position among the inputs.
  int64_t keys = 1;
  int64_t first = 0;
  int64_t end = 1;

  bool operator==(const IdCount&) const = default;
};

struct Symbol {
  std::string name;
  int64_t min = 0;
  int64_t max = INT64_MAX;
  std::optional<IdCount> counts{};
};

/// Inputs for which `nonzero` is 0 are refused, with a message that quotes `text`.
struct Requirement {
  Size nonzero;
  std::string text;
};

struct GraphOutput {
  Value value;
  std::string name{};
};

/// The limits of a graph, beside `max_rank`.
inline constexpr int64_t max_nodes = 1 << 17;
inline constexpr int64_t max_symbols = 64;
inline constexpr int64_t max_map_inputs = 7;
inline constexpr int64_t max_map_steps = 32;
inline constexpr int64_t max_elements = int64_t{1} << 40;

/// Each call checks all that it can without knowing the symbols. The rest is checked for each new
/// shape of the inputs.
class Graph {
 public:
  /// Unless it `counts` ids, some input must have it as a size, perhaps times a number and plus a
  /// number.
  Size symbol(const Symbol& symbol);
  /// Returns its number. Its rows are given when the program is made.
  int64_t table(Table table);
  void require(Requirement requirement);
  Value add(Node node);
  void output(Value value, std::string name = {});

  // These are short for `add`.
  Value input(std::string name, DType dtype, Shape shape);
  /// It borrows the memory until the program is made.
  Value constant(ConstView array);
  Value constant(const ConstScaledMatrix& matrix);
  /// It has no axes.
  Value scalar(float value);
  Value reshape(Value x, Shape shape);
  Value permute(Value x, std::vector<int64_t> order);
  Value slice(Value x, int64_t axis, const Size& first, const Size& count);
  /// A map of one step.
  Value apply(Function function, std::vector<Value> operands);
  Value cast(Value x, DType dtype);

  std::span<const Node> nodes() const { return nodes_; }
  const Node& node(Value value) const { return nodes_.at(value); }
  const ValueType& type(Value value) const { return types_.at(value); }
  std::span<const Value> inputs() const { return inputs_; }
  std::span<const GraphOutput> outputs() const { return outputs_; }
  std::span<const Symbol> symbols() const { return symbols_; }
  std::span<const Table> tables() const { return tables_; }
  std::span<const Requirement> requirements() const { return requirements_; }

  /// Any text, which is saved with the program. Python keeps the model's signature here.
  std::string notes;
  /// Numbers that are saved with it too, for whatever runs it, such as a model's stop tokens.
  std::map<std::string, std::vector<int64_t>, std::less<>> properties;

 private:
  void check_symbols(const Size& size) const;

  std::vector<Node> nodes_;
  std::vector<ValueType> types_;
  std::vector<Value> inputs_;
  std::vector<GraphOutput> outputs_;
  std::vector<Symbol> symbols_;
  std::vector<Table> tables_;
  std::vector<Requirement> requirements_;
};

std::string_view name_of(Op op);
std::string_view name_of(Function function);

}  // namespace opsmith
