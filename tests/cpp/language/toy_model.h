#pragma once

// A small random decoder, as a graph and as float64 loops. Each of its two layers is attention and
// a gated layer, both with a residual, and its embedding is also its output layer.

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "opsmith/language_model.h"

namespace opsmith::test {

struct ToyShape {
  int64_t heads = 4, key_heads = 2, key_width = 16, value_width = 16;
  int64_t window = 0;  ///< Only the first layer has these two.
  float soft_cap = 0;
  bool quantized = false;
};

class ToyModel {
 public:
  static constexpr int64_t vocabulary = 100, width = 32, inner = 96, context_length = 600;

  explicit ToyModel(const ToyShape& shape) : shape_(shape) {
    std::mt19937 engine(1);
    const auto add = [&](int64_t rows, int64_t columns, float size) {
      std::vector<float>& values = matrices_.emplace_back(rows * columns);
      for (float& value : values)
        value = (static_cast<float>(engine() % 2001) - 1000) * size / 1000 /
                std::sqrt(static_cast<float>(columns));
      rows_.push_back(rows);
    };
    add(vocabulary, width, 3);
    add(context_length, width, 3);
    for (int layer = 0; layer < 2; ++layer) {
      add(shape.heads * shape.key_width, width, 5);
      add(shape.key_heads * shape.key_width, width, 5);
      add(shape.key_heads * shape.value_width, width, 2);
      add(width, shape.heads * shape.value_width, 3);
      add(inner, width, 2);
      add(inner, width, 2);
      add(width, inner, 2);
    }
  }

  Graph graph() const {
    Graph g;
    const Size tokens = g.symbol({"tokens"}), picks = g.symbol({"picked"});
    const Value ids = g.input("ids", DType::int64, {tokens});
    const Value positions = g.input("positions", DType::int64, {tokens});
    g.input("lengths", DType::int64, {tokens});
    const Value picked = g.input("picked", DType::int64, {picks});
    std::vector<Value> weights;
    for (size_t i = 0; i < matrices_.size(); ++i)
      weights.push_back(g.constant(
          ConstView(matrices_[i].data(), {rows_[i], std::ssize(matrices_[i]) / rows_[i]})));
    const auto format = shape_.quantized
                            ? std::optional(WeightFormat{NumberFormat::int6, DType::float16, 1, 32})
                            : std::nullopt;
    const auto times = [&](Value x, int matrix) {
      return g.add({.op = Op::linear,
                    .inputs = {x, weights[matrix]},
                    .quantize_input = true,
                    .scales_by_block = true,
                    .weight_format = format});
    };
    Value x =
        g.apply(Function::add,
                {g.add({.op = Op::lookup, .inputs = {weights[0], ids}, .weight_format = format}),
                 g.add({.op = Op::lookup, .inputs = {weights[1], positions}})});
    for (const int first : {2, 9}) {
      const Value attended = g.add(
          {.op = Op::cached_attention,
           .inputs = {g.reshape(times(x, first), {tokens, shape_.heads, shape_.key_width}),
                      g.reshape(times(x, first + 1), {tokens, shape_.key_heads, shape_.key_width}),
                      g.reshape(times(x, first + 2),
                                {tokens, shape_.key_heads, shape_.value_width})},
           .sizes = {first == 2 ? shape_.window : 0},
           .soft_cap = first == 2 ? shape_.soft_cap : 0});
      x = g.apply(
          Function::add,
          {x, times(g.reshape(attended, {tokens, shape_.heads * shape_.value_width}), first + 3)});
      const Value gated = g.apply(
          Function::mul, {g.apply(Function::tanh, {times(x, first + 4)}), times(x, first + 5)});
      x = g.apply(Function::add, {x, times(gated, first + 6)});
    }
    g.output(times(g.add({.op = Op::gather, .inputs = {x, g.reshape(picked, {picks, 1})}}), 0));
    g.properties["context_length"] = {context_length};
    return g;
  }

  std::vector<double> logits(std::span<const int64_t> ids) const {
    std::vector<Row> xs;
    for (int64_t t = 0; t < std::ssize(ids); ++t) {
      Row& x = xs.emplace_back(width);
      for (int64_t i = 0; i < width; ++i)
        x[i] = double{matrices_[0][ids[t] * width + i]} + matrices_[1][t * width + i];
    }
    for (const int first : {2, 9}) {
      std::vector<Row> keys, values;
      for (Row& x : xs) {
        keys.push_back(times(x, first + 1));
        values.push_back(times(x, first + 2));
        add_to(x, times(attend(times(x, first), keys, values, first == 2), first + 3));
        Row gated = times(x, first + 5);
        std::ranges::transform(gated, times(x, first + 4), gated.begin(),
                               [](double a, double b) { return a * std::tanh(b); });
        add_to(x, times(gated, first + 6));
      }
    }
    Row all;
    for (const Row& x : xs) std::ranges::copy(times(x, 0), std::back_inserter(all));
    return all;
  }

 private:
  using Row = std::vector<double>;

  static void add_to(Row& x, const Row& other) {
    std::ranges::transform(x, other, x.begin(), std::plus());
  }

  Row times(const Row& x, int matrix) const {
    Row out(rows_[matrix]);
    for (size_t i = 0; i < matrices_[matrix].size(); ++i)
      out[i / x.size()] += matrices_[matrix][i] * x[i % x.size()];
    return out;
  }

  Row attend(const Row& query, const std::vector<Row>& keys, const std::vector<Row>& values,
             bool is_first) const {
    const int64_t count = std::ssize(keys), k = shape_.key_width, v = shape_.value_width;
    const int64_t first =
        is_first && shape_.window > 0 ? std::max<int64_t>(count - shape_.window, 0) : 0;
    Row out(shape_.heads * v);
    for (int64_t head = 0; head < shape_.heads; ++head) {
      const int64_t shared = head / (shape_.heads / shape_.key_heads);
      double total = 0;
      for (int64_t t = first; t < count; ++t) {
        double score = 0;
        for (int64_t i = 0; i < k; ++i) score += query[head * k + i] * keys[t][shared * k + i];
        score /= std::sqrt(k);
        if (is_first && shape_.soft_cap > 0)
          score = shape_.soft_cap * std::tanh(score / shape_.soft_cap);
        const double weight = std::exp(score);
        total += weight;
        for (int64_t i = 0; i < v; ++i) out[head * v + i] += weight * values[t][shared * v + i];
      }
      for (int64_t i = 0; i < v; ++i) out[head * v + i] /= total;
    }
    return out;
  }

  ToyShape shape_;
  std::vector<std::vector<float>> matrices_;
  std::vector<int64_t> rows_;
};

inline std::vector<int64_t> toy_tokens(int64_t count, unsigned seed) {
  std::mt19937 engine(seed);
  std::vector<int64_t> ids(count);
  for (int64_t& id : ids) id = static_cast<int64_t>(engine() % ToyModel::vocabulary);
  return ids;
}

inline std::vector<float> logits_of(const Context& context, const LanguageModel& model,
                                    std::span<const int64_t> ids, std::optional<DType> cache = {}) {
  std::vector<float> out(ids.size() * ToyModel::vocabulary);
  model.logits(context, ids, {out.data(), {std::ssize(ids), ToyModel::vocabulary}}, cache);
  return out;
}

/// Each sample's tokens, for a generator that has no other request.
inline std::vector<std::vector<int64_t>> answers_of(const Context& context,
                                                    TokenGenerator& generator,
                                                    const GenerationRequest& request) {
  std::vector<std::vector<int64_t>> answers(request.samples);
  for (generator.add(context, request); !generator.idle();) {
    for (const GeneratedToken& token : generator.step(context))
      answers[token.sample].push_back(token.id);
  }
  return answers;
}

/// The length of the difference, relative to that of `expected`.
double distance(const auto& actual, const auto& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::sqrt(error / size);
}

}  // namespace opsmith::test
