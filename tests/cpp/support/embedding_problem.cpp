#include "support/embedding_problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace opsmith::test {
namespace {

// Where each bag starts in the flattened pooled output, in bag order.
std::vector<int64_t> bag_outputs(const std::vector<int64_t>& widths,
                                 const std::vector<int64_t>& sizes, bool flat, Dims& shape) {
  const size_t ranks = sizes.size() / widths.size();
  std::vector<std::vector<int64_t>> by_feature(widths.size());
  int64_t position = 0;
  // A fixed batch is laid out like one with a rank for each sample.
  for (size_t rank = 0; rank < (flat ? ranks : sizes[0]); ++rank) {
    for (size_t f = 0; f < widths.size(); ++f) {
      for (int64_t bag = 0; bag < (flat ? sizes[f * ranks + rank] : 1); ++bag) {
        by_feature[f].push_back(position);
        position += widths[f];
      }
    }
  }
  int64_t total_width = 0;
  for (const int64_t width : widths) total_width += width;
  shape = flat ? Dims{position} : Dims{sizes[0], total_width};
  std::vector<int64_t> outputs;
  for (const auto& feature : by_feature)
    outputs.insert(outputs.end(), feature.begin(), feature.end());
  return outputs;
}

double decay_of(const Problem& problem, const OwnedTable& table, int64_t row) {
  const auto& decay = problem.options.global_decay;
  if (!decay || table.row_steps.get(row) == 0) return 1;
  const double missed =
      std::max(static_cast<double>(decay->step) - table.row_steps.get(row) - 1, 0.0);
  return std::max(decay->lower_bound, std::pow(1 - decay->rate, missed));
}

double weight_of(const Problem& problem, int64_t table, int64_t row, int64_t column) {
  const OwnedTable& owned = problem.tables[table];
  return decay_of(problem, owned, row) * owned.weights.get(row * owned.weights.size(1) + column);
}

void rowwise_adagrad(const EmbeddingOptimizer& o, const Array& squares, int64_t row,
                     const std::vector<double>& g, std::vector<double>& w) {
  const double l2 = o.weight_decay_mode == WeightDecayMode::l2 ? o.weight_decay : 0;
  double h = squares.get(row);
  for (size_t d = 0; d < g.size(); ++d)
    h += std::pow(g[d] + l2 * w[d], 2) / static_cast<double>(g.size());
  squares.set(row, h);
  const double k = o.learning_rate / (std::sqrt(h) + o.eps);
  const double keep = 1 - (l2 > 0 ? k : o.learning_rate) * o.weight_decay;
  double norm = 0;
  for (size_t d = 0; d < g.size(); ++d) {
    w[d] = keep * w[d] - k * g[d];
    norm = std::hypot(norm, w[d]);
  }
  for (double& value : w) value *= o.max_norm > 0 && norm > o.max_norm ? o.max_norm / norm : 1;
}

double length_of(const std::vector<double>& row) {
  return std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
}

void lars(const EmbeddingOptimizer& o, const Array& momentum, int64_t row,
          const std::vector<double>& g, std::vector<double>& w) {
  const double pull = length_of(g) + o.weight_decay * length_of(w);
  const double rate = pull == 0 ? 0 : o.learning_rate * o.eta * length_of(w) / pull;
  for (int64_t d = 0, i = row * std::ssize(g); d < std::ssize(g); ++d, ++i) {
    const double velocity = o.beta1 * momentum.get(i) + rate * (g[d] + o.weight_decay * w[d]);
    momentum.set(i, velocity);
    w[d] -= velocity;
  }
}

/// Both kinds of Adam, and both of LAMB.
void two_moments(const EmbeddingOptimizer& o, const OwnedTable& table, int64_t row, double step,
                 const std::vector<double>& g, std::vector<double>& w) {
  const int64_t width = std::ssize(g);
  const bool rowwise = table.squares.rank() == 1;
  const auto update_squares = [&](int64_t i, double square) {
    const double v = o.beta2 * table.squares.get(i) + (1 - o.beta2) * square;
    table.squares.set(i, v);
    return v;
  };
  const double mean_square = std::pow(length_of(g), 2) / static_cast<double>(width);
  const double of_row = rowwise ? update_squares(row, mean_square) : 0;
  std::vector<double> direction(width);
  for (int64_t d = 0, i = row * width; d < width; ++d, ++i) {
    const double m = o.beta1 * table.momentum.get(i) + (1 - o.beta1) * g[d];
    table.momentum.set(i, m);
    const double v = rowwise ? of_row : update_squares(i, g[d] * g[d]);
    const double size = std::sqrt(v / (1 - std::pow(o.beta2, step))) + o.eps;
    direction[d] = m / (1 - std::pow(o.beta1, step)) / size + o.weight_decay * w[d];
  }
  const bool lamb = o.kind == OptimizerKind::lamb || o.kind == OptimizerKind::partial_rowwise_lamb;
  const double rate = o.learning_rate * (lamb ? length_of(w) / length_of(direction) : 1);
  for (int64_t d = 0; d < width; ++d) w[d] -= rate * direction[d];
}

// Algorithm 1 of McMahan and others (2013), whose z is the stored term over the learning rate.
void ftrl(const EmbeddingOptimizer& o, const OwnedTable& table, int64_t i, double g, double& w) {
  const double before = table.squares.get(i), n = before + g * g, alpha = o.learning_rate;
  const double z =
      table.momentum.get(i) / alpha + g - (std::sqrt(n) - std::sqrt(before)) / alpha * w;
  table.squares.set(i, n);
  table.momentum.set(i, z * alpha);
  const double excess = std::abs(z) <= o.l1 ? 0 : z - std::copysign(o.l1, z);
  w = -excess / ((o.eps + std::sqrt(n)) / alpha + o.weight_decay);
}

void elementwise(const EmbeddingOptimizer& o, const OwnedTable& table, int64_t i, double g,
                 double& w) {
  if (o.kind == OptimizerKind::sgd) {
    w -= o.learning_rate * g;
  } else if (o.kind == OptimizerKind::adagrad) {
    const double h = table.squares.get(i) + g * g;
    table.squares.set(i, h);
    w -= o.learning_rate * g / (std::sqrt(h) + o.eps);
  } else if (o.kind == OptimizerKind::ftrl) {
    ftrl(o, table, i, g, w);
  } else {
    g += o.weight_decay * w;
    const double v = o.beta2 * table.squares.get(i) + (1 - o.beta2) * g * g;
    table.squares.set(i, v);
    if (o.kind == OptimizerKind::rmsprop) {
      w -= o.learning_rate * g / (std::sqrt(v) + o.eps);
      return;
    }
    const double delta = std::sqrt(table.momentum.get(i) + o.eps) / std::sqrt(v + o.eps) * g;
    table.momentum.set(i, o.beta2 * table.momentum.get(i) + (1 - o.beta2) * delta * delta);
    w -= o.learning_rate * delta;
  }
}

bool is_one_of(OptimizerKind kind, std::initializer_list<OptimizerKind> kinds) {
  return std::ranges::count(kinds, kind) > 0;
}

}  // namespace

Problem::Problem(Random& random, int64_t size, Padding padding) {
  options.pooling = random.pick({Pooling::sum, Pooling::mean, Pooling::none});
  options.bounds_check =
      random.pick({BoundsCheck::fatal, BoundsCheck::warning, BoundsCheck::ignore});
  const bool pooled = options.pooling != Pooling::none;
  const auto any_width = [&] { return random.integer(1, random.pick({4, 20, 70, 300})); };
  const int64_t common_width = any_width();
  tables.resize(random.integer(1, 4));
  for (OwnedTable& table : tables) {
    table.weights = random.uniform(
        random.float_dtype(), {random.integer(1, 4 * size), pooled ? any_width() : common_width});
    if (padding == Padding::sometimes && random.one_in(2)) {
      table.padding_row = random.integer(0, std::min<int64_t>(table.weights.size(0) - 1, 2));
    }
  }
  std::vector<int64_t> widths(random.integer(1, 5));
  for (int64_t& width : widths) {
    feature_tables.push_back(random.integer(0, std::ssize(tables) - 1));
    width = tables[feature_tables.back()].weights.size(1);
  }
  options.feature_tables = feature_tables;

  const bool variable = random.one_in(3);
  const int64_t ranks = variable ? random.integer(1, 3) : 1;
  std::vector<int64_t> sizes(widths.size() * ranks, random.integer(size / 20, size));
  if (variable) {
    for (int64_t& bags : sizes) bags = random.integer(0, size);
    batch_sizes = sizes;
  }
  const auto outputs = bag_outputs(widths, sizes, variable, output_shape);

  const bool weighted = pooled && random.one_in(2);
  const int64_t longest = random.pick({1, 3, 12});
  std::vector<int64_t> ids, starts{0};
  std::vector<double> weights;
  for (int64_t segment = 0; segment < std::ssize(sizes); ++segment) {
    const int64_t table = feature_tables[segment / ranks];
    const int64_t rows = tables[table].weights.size(0);
    for (int64_t bag = 0; bag < sizes[segment]; ++bag) {
      const int64_t length = random.integer(0, longest);
      const size_t first_lookup = lookups.size();
      int64_t counted = length;
      for (int64_t i = 0; i < length; ++i) {
        const int64_t position = std::ssize(ids);
        const bool bad = options.bounds_check != BoundsCheck::fatal && random.one_in(10);
        ids.push_back(bad ? random.pick<int64_t>({-1, -1, -2, rows}) : random.integer(0, rows - 1));
        weights.push_back(weighted ? static_cast<double>(random.integer(-8, 8)) / 4 : 1);
        if (ids.back() == -1) continue;
        const int64_t row = bad ? 0 : ids.back();
        const bool trains = row != tables[table].padding_row;
        counted -= trains ? 0 : 1;
        if (!trains && pooled) continue;
        lookups.push_back({position, table, row,
                           pooled ? outputs[starts.size() - 1] : position * common_width, 1,
                           weights.back(), trains});
      }
      for (size_t i = first_lookup; options.pooling == Pooling::mean && i < lookups.size(); ++i) {
        lookups[i].bag_scale = 1.0 / static_cast<double>(counted);
      }
      starts.push_back(std::ssize(ids));
    }
  }
  if (!pooled) output_shape = {std::ssize(ids), common_width};
  indices = Array(random.index_dtype(), ids);
  offsets = Array(random.index_dtype(), starts);
  if (weighted) sample_weights = Array(DType::float32, weights);
}

std::vector<EmbeddingTable> Problem::views() const {
  std::vector<EmbeddingTable> views;
  for (const OwnedTable& t : tables)
    views.push_back({t.weights, t.squares, t.momentum, t.row_steps, {}, t.padding_row});
  return views;
}

Problem Problem::clone() const {
  Problem copy = *this;
  copy.options.feature_tables = copy.feature_tables;
  for (OwnedTable& t : copy.tables) {
    t = {t.weights.clone(), t.squares.clone(), t.momentum.clone(), t.row_steps.clone(),
         t.padding_row};
  }
  return copy;
}

EmbeddingOptimizer Problem::add_optimizer(Random& random) {
  using enum OptimizerKind;
  const OptimizerKind rarer = random.pick(
      {partial_rowwise_adam, lamb, partial_rowwise_lamb, lars, ftrl, rmsprop, adadelta});
  EmbeddingOptimizer o{.kind = random.pick({sgd, adagrad, rowwise_adagrad, rowwise_adagrad, adam,
                                            rarer, rarer, rarer}),
                       .learning_rate = 0.1,
                       .eps = 1e-3,
                       .stochastic_rounding = random.one_in(2),
                       .seed = 7,
                       .step = random.integer(6, 9)};
  if (random.one_in(3)) o.max_gradient = 0.5;
  if (o.kind == rowwise_adagrad) {
    o.weight_decay_mode =
        random.pick({WeightDecayMode::none, WeightDecayMode::l2, WeightDecayMode::decoupled});
    o.weight_decay = o.weight_decay_mode == WeightDecayMode::none ? 0 : 0.3;
    o.max_norm = random.pick({0.0, 0.0, 2.0});
    if (o.weight_decay_mode == WeightDecayMode::decoupled && random.one_in(2)) {
      options.global_decay = {o.learning_rate * o.weight_decay, 0.88, o.step};
    }
  } else if (o.kind == adam) {
    o.weight_decay = random.pick({0.0, 0.3});
    o.rowwise_bias_correction = random.one_in(2);
  } else if (o.kind == rarer) {
    o.weight_decay = random.pick({0.0, 0.3});
    o.beta1 = 0.7;
    o.beta2 = 0.8;
    o.eta = 0.4;
    o.l1 = o.kind == ftrl ? random.pick({0.0, 3.0}) : 0;
  }
  const bool rowwise =
      is_one_of(o.kind, {rowwise_adagrad, partial_rowwise_adam, partial_rowwise_lamb});
  for (OwnedTable& table : tables) {
    const Dims shape = table.weights.shape();
    const auto state_dtype = [&] {
      return is_one_of(o.kind, {adam, partial_rowwise_adam}) && random.one_in(3) ? DType::bfloat16
                                                                                 : DType::float32;
    };
    if (rowwise) {
      table.squares = random.uniform(DType::float32, {shape[0]}, 0.1, 1);
    } else if (!is_one_of(o.kind, {sgd, lars})) {
      table.squares = random.uniform(state_dtype(), shape, 0.1, 1);
    }
    if (!is_one_of(o.kind, {sgd, adagrad, rowwise_adagrad, rmsprop}))
      table.momentum = random.uniform(state_dtype(), shape, o.kind == adadelta ? 0 : -1, 1);
    if (options.global_decay || o.rowwise_bias_correction) {
      table.row_steps = Array(random.pick({DType::int64, DType::float32}),
                              random.uniform(DType::int64, {shape[0]}, 0, 6).values());
    }
  }
  return o;
}

std::vector<double> reference_forward(const Problem& problem) {
  std::vector<double> out(problem.output_shape.product());
  for (const Lookup& id : problem.lookups) {
    for (int64_t d = 0; d < problem.tables[id.table].weights.size(1); ++d) {
      out[id.output + d] +=
          id.bag_scale * id.sample_weight * weight_of(problem, id.table, id.row, d);
    }
  }
  return out;
}

std::vector<double> reference_sample_weights_gradient(const Problem& problem, const Array& gradient,
                                                      double max_gradient) {
  std::vector<double> out(problem.indices.size(0));
  if (problem.options.pooling == Pooling::none) return out;
  for (const Lookup& id : problem.lookups) {
    for (int64_t d = 0; d < problem.tables[id.table].weights.size(1); ++d) {
      out[id.position] += id.bag_scale * weight_of(problem, id.table, id.row, d) *
                          std::clamp(gradient.get(id.output + d), -max_gradient, max_gradient);
    }
  }
  return out;
}

RowSums reference_row_gradients(const Problem& problem, const std::vector<Array>& gradients,
                                double max_gradient) {
  RowSums sums;
  for (const Array& gradient : gradients) {
    for (const Lookup& id : problem.lookups) {
      if (!id.trains) continue;
      auto& g = sums[{id.table, id.row}];
      g.resize(problem.tables[id.table].weights.size(1));
      for (int64_t d = 0; d < std::ssize(g); ++d) {
        g[d] += id.bag_scale * id.sample_weight *
                std::clamp(gradient.get(id.output + d), -max_gradient, max_gradient);
      }
    }
  }
  return sums;
}

void reference_update(const Problem& problem, const std::vector<Array>& gradients,
                      const EmbeddingOptimizer& o) {
  for (const auto& [place, g] : reference_row_gradients(problem, gradients, o.max_gradient)) {
    const auto [t, row] = place;
    const OwnedTable& table = problem.tables[t];
    const int64_t width = std::ssize(g);
    std::vector<double> w(width);
    for (int64_t d = 0; d < width; ++d) w[d] = weight_of(problem, t, row, d);
    const double step =
        o.rowwise_bias_correction ? table.row_steps.get(row) + 1 : static_cast<double>(o.step);
    if (table.row_steps.present()) table.row_steps.set(row, step);
    using Kind = OptimizerKind;
    if (o.kind == Kind::rowwise_adagrad) {
      rowwise_adagrad(o, table.squares, row, g, w);
    } else if (o.kind == Kind::lars) {
      lars(o, table.momentum, row, g, w);
    } else if (is_one_of(o.kind, {Kind::adam, Kind::partial_rowwise_adam, Kind::lamb,
                                  Kind::partial_rowwise_lamb})) {
      two_moments(o, table, row, step, g, w);
    } else {
      for (int64_t d = 0; d < width; ++d) elementwise(o, table, row * width + d, g[d], w[d]);
    }
    for (int64_t d = 0; d < width; ++d) table.weights.set(row * width + d, w[d]);
  }
}

}  // namespace opsmith::test
