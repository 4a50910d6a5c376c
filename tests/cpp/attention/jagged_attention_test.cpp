#include "opsmith/jagged_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(JaggedAttention);

/// HSTU's rule, step by step as the manual gives it.
bool may_see(const HstuOptions& rule, int64_t length, int64_t targets, int64_t i, int64_t j) {
  const int64_t contextual = rule.contextual_seq_len;
  const int64_t end = (contextual > 0 ? length - contextual + 1 : length) - targets;
  const auto position = [&](int64_t token) {
    return std::min(contextual > 0 ? std::max<int64_t>(token - contextual + 1, 0) : token, end);
  };
  if (contextual > 0 && position(i) == 0 && position(j) < end) return true;
  const int64_t ahead = position(i) - position(j), distance = rule.causal ? ahead : std::abs(ahead);
  const bool is_full =
      rule.min_full_attn_seq_len > 0 && position(i) >= end - rule.min_full_attn_seq_len;
  return (i == j || distance > 0) &&
         (rule.max_attn_len == 0 || distance <= rule.max_attn_len || is_full);
}

struct JaggedProblem {
  /// The output, and the gradients of the queries, keys and values.
  using Results = std::array<Array, 4>;

  JaggedProblem(Random& random, int64_t longest, bool is_softmax)
      : softmax(is_softmax),
        each(!softmax && random.one_in(3) ? random.integer(1, longest) : 0),
        heads(random.integer(1, 2)),
        width(random.integer(0, longest > 50 ? 5 : 70)),
        value_width(random.integer(1, longest > 50 ? 5 : 70)),
        rule{.max_seq_len = longest, .alpha = 0.7F, .causal = random.one_in(2)} {
    std::vector<int64_t> lengths(random.integer(1, 3));
    for (int64_t& length : lengths) {
      length = random.integer(each, longest);
      targets.push_back(softmax || random.one_in(2) ? 0 : random.integer(0, length));
    }
    starts = offsets_of(lengths);
    offsets = Array(random.index_dtype(), starts);
    const DType dtype = random.float_dtype();
    const int64_t queries = each > 0 ? each * std::ssize(lengths) : starts.back();
    query = random.uniform(dtype, {queries, heads, width});
    key = random.uniform(dtype, {starts.back(), heads, width});
    value = random.uniform(dtype, {starts.back(), heads, value_width});
    gradient = random.uniform(dtype, {queries, heads, value_width});
    if (softmax) return;
    rule.num_targets = targets;
    for (int64_t* limit :
         {&rule.max_attn_len, &rule.contextual_seq_len, &rule.min_full_attn_seq_len})
      *limit = random.one_in(2) ? 0 : random.integer(1, longest / 2 + 1);
  }

  Results blank(DType dtype) const {
    return {Array(dtype, gradient.shape()), Array(dtype, query.shape()), Array(dtype, key.shape()),
            Array(dtype, value.shape())};
  }

  Results run(const Context& context, Dropout dropout = {}) const {
    const JaggedSequences inputs{query, key, value, offsets};
    Results results = blank(DType::float32);
    const JaggedGradients gradients{results[1], results[2], results[3]};
    if (softmax) {
      const JaggedAttentionOptions options{rule.causal, rule.alpha, dropout};
      const Array totals(DType::float32, {query.size(0), heads});
      jagged_attention(context, inputs, results[0], totals, options);
      jagged_attention_backward(context, inputs, results[0], totals, gradient, gradients, options);
    } else {
      hstu_attention(context, inputs, results[0], rule);
      hstu_attention_backward(context, inputs, gradient, gradients, rule);
    }
    return results;
  }

  Results expected() const {
    Results results = blank(DType::float64);
    for (const Array& result : results) std::fill_n(result.as<double>(), result.elements(), 0.0);
    for (int64_t s = 0; s < std::ssize(targets); ++s) {
      const int64_t length = starts[s + 1] - starts[s], count = each > 0 ? each : length;
      for (int64_t i = 0; i < count * heads; ++i)
        add_query(s, length - count + i / heads, (each > 0 ? s * each : starts[s]) * heads + i,
                  results);
    }
    return results;
  }

  /// `row` counts the queries of all heads.
  void add_query(int64_t s, int64_t token, int64_t row, const Results& results) const {
    const auto dot = [row](const Array& own, const Array& other, int64_t other_row) {
      double sum = 0;
      for (int64_t c = 0, n = own.size(2); c < n; ++c)
        sum += own.get(row * n + c) * other.get(other_row * n + c);
      return sum;
    };
    const auto add = [](const Array& to, int64_t at, double factor, const Array& from, int64_t r) {
      for (int64_t c = 0, n = to.size(2); c < n; ++c)
        to.as<double>()[at * n + c] += factor * from.get(r * n + c);
    };
    std::vector<int64_t> seen;
    double total = 0, mean = 0;
    for (int64_t j = 0, length = starts[s + 1] - starts[s]; j < length; ++j) {
      if (!may_see(rule, length, targets[s], token, j)) continue;
      const int64_t other = seen.emplace_back((starts[s] + j) * heads + row % heads);
      const double weight = std::exp(rule.alpha * dot(query, key, other));
      total += weight;
      mean += weight * dot(gradient, value, other);
    }
    for (const int64_t other : seen) {
      const double z = rule.alpha * dot(query, key, other), gate = 1 / (1 + std::exp(-z));
      const auto divisor = static_cast<double>(rule.max_seq_len);
      const double weight = softmax ? std::exp(z) / total : z * gate / divisor;
      const double upstream = dot(gradient, value, other);
      const double slope = softmax ? weight * (upstream - mean / total)
                                   : upstream * gate * (1 + z * (1 - gate)) / divisor;
      add(results[0], row, weight, value, other);
      add(results[1], row, slope * rule.alpha, key, other);
      add(results[2], other, slope * rule.alpha, query, row);
      add(results[3], other, weight, gradient, row);
    }
  }

  bool softmax;
  int64_t each;  ///< The queries of each sequence, if its history is cached.
  int64_t heads, width, value_width;
  HstuOptions rule;
  std::vector<int64_t> targets, starts;
  Array offsets, query, key, value, gradient;
};

TEST_P(JaggedAttention, BothPassesFollowTheirFormulasOnAnyThreads) {
  for (int64_t trial = 0; trial < 48; ++trial) {
    SCOPED_TRACE(trial);
    Random random(trial);
    const JaggedProblem problem(random, trial % 5 == 0 ? 300 : 20, trial % 3 == 0);
    const auto found = problem.run(SerialContext(GetParam())), expected = problem.expected();
    const auto shared = problem.run(BackwardsContext(9, GetParam()));
    for (size_t n = 0; n < found.size(); ++n) {
      for (int64_t i = 0; i < found[n].elements(); ++i)
        ASSERT_NEAR(found[n].get(i), expected[n].get(i), 2e-5) << "array " << n << " at " << i;
      ASSERT_TRUE(shared[n].same_bits(found[n]));
    }
  }
}

// The output is linear in the values, so this holds only if both passes drop the same weights.
TEST_P(JaggedAttention, BothPassesDropTheSameWeights) {
  Random random(3);
  const JaggedProblem problem(random, 400, true);
  const auto dropped = problem.run(context_, {0.5, 7});
  const auto product = [](const Array& a, const Array& b) {
    const std::vector<double> values = a.values();
    return std::inner_product(values.begin(), values.end(), b.values().begin(), 0.0);
  };
  const double forward = product(dropped[0], problem.gradient);
  EXPECT_NEAR(forward, product(dropped[3], problem.value), 1e-4);
  EXPECT_GT(std::abs(forward - product(problem.run(context_, {0.5, 8})[0], problem.gradient)),
            0.01);
}

}  // namespace
}  // namespace opsmith::test
