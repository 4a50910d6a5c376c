// Predicts how operators would scale on a machine with many cores: `make bench-many-cores`.
//
// Each task is run and timed on this machine, one at a time, and the prediction is the longest path
// through those times. It is a model that ignores memory bandwidth, so it shows only what is serial
// or out of balance.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "opsmith/embedding.h"
#include "opsmith/kv_cache.h"
#include "opsmith/linear.h"
#include "opsmith/simulation.h"

namespace {

using opsmith::Buffer;
using opsmith::Context;
using opsmith::Dims;
using opsmith::DType;
using opsmith::View;

/// Takes the context, and the number of the call, by which inputs rotate.
using Work = std::function<void(const Context&, int)>;

/// Owns arrays of small random floats.
class Arrays {
 public:
  View floats(const Dims& shape) {
    const View view = empty(DType::float32, shape);
    opsmith::embedding_initialize(opsmith::SerialContext(),
                                  {view.as<float>(), {shape[0], shape.product() / shape[0]}}, 0.01,
                                  0.1, owned_.size());
    return view;
  }
  View empty(DType dtype, const Dims& shape) {
    return {owned_.emplace_back(shape.product() * size_of(dtype)).data(), dtype, shape};
  }

 private:
  std::vector<Buffer> owned_;
};

void report(const char* name, int workers, const Work& work) {
  const opsmith::SerialContext serial;
  const opsmith::SimulatedContext simulated(workers);
  std::vector<double> alone;
  std::vector<opsmith::SimulatedContext::Prediction> together;
  for (int call = 0; call < 42; call += 2) {
    const auto start = std::chrono::steady_clock::now();
    work(serial, call);
    alone.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    together.push_back(simulated.predict([&] { work(simulated, call + 1); }));
  }
  std::ranges::sort(alone);
  std::ranges::sort(together, {}, &opsmith::SimulatedContext::Prediction::seconds);
  const auto& median = together[together.size() / 2];
  std::printf("| %-44s | %13.2f | %12.3f | %9.3f | %6d | %8.1f |\n", name,
              1e3 * alone[alone.size() / 2], 1e3 * median.seconds, 1e3 * median.serial_seconds,
              static_cast<int>(median.phases), alone[alone.size() / 2] / median.seconds);
}

/// A forward pass and a step of row-wise Adagrad, on tables of width 64 and bags of 20 ids.
void report_training(const char* name, int workers, int64_t table_count, int64_t samples,
                     bool skewed) {
  constexpr int64_t rows = 200'000, width = 64, bag = 20;
  Arrays arrays;
  std::vector<opsmith::EmbeddingTable> tables(table_count);
  for (auto& table : tables) table = {arrays.floats({rows, width}), arrays.floats({rows})};
  const View gradient = arrays.floats({samples, table_count * width});
  const View out = arrays.floats(gradient.shape());
  std::vector<int64_t> offsets(table_count * samples + 1);
  for (size_t i = 0; i < offsets.size(); ++i) offsets[i] = static_cast<int64_t>(i) * bag;
  std::mt19937_64 random(0);
  std::vector<std::vector<int64_t>> ids(5, std::vector<int64_t>(offsets.back()));
  for (auto& batch : ids) {
    // Under Zipf's law the logarithm of a rank is uniform. The product scatters the ranks.
    std::ranges::generate(batch, [&] {
      const double place = std::uniform_real_distribution()(random);
      return static_cast<int64_t>(skewed ? std::pow(rows, place) : place * rows) * 7919 % rows;
    });
  }
  report(name, workers, [&](const Context& context, int call) {
    const opsmith::BatchGradient pass{{ids[call % ids.size()], offsets}, gradient};
    opsmith::embedding_forward(context, tables, pass.batch, out);
    opsmith::embedding_update(context, {&pass, 1}, tables,
                              {.kind = opsmith::OptimizerKind::rowwise_adagrad});
  });
}

void report_linear(const char* name, int workers, int64_t k, int64_t n, bool integers) {
  constexpr int64_t m = 512;
  const opsmith::SerialContext serial;
  Arrays arrays;
  opsmith::ScaledMatrix weights{arrays.floats({n, k})};
  if (integers) {
    const View values = weights.codes;
    weights = {arrays.empty(DType::int8, {n, k}), opsmith::NumberFormat::int8, k,
               arrays.floats({n, 1})};
    opsmith::quantize(serial, values, weights);
  }
  const View packed = arrays.empty(DType::uint8, {packed_weights_bytes(serial.isa(), weights)});
  opsmith::pack_weights(serial, weights, packed);
  const View x = arrays.floats({m, k}), out = arrays.floats({m, n});
  report(name, workers, [&](const Context& context, int) {
    opsmith::linear(context, {x}, packed, out, {.quantize_input = integers});
  });
}

/// One new token of one sequence, with 32 query heads and 8 heads in the cache.
void report_attention(const char* name, int workers, int64_t length) {
  Arrays arrays;
  const View keys = arrays.floats({length / 16, 16, 8, 128}), values = arrays.floats(keys.shape());
  const View query = arrays.floats({1, 32, 128}), out = arrays.floats(query.shape());
  std::vector<int64_t> blocks(length / 16);
  std::iota(blocks.begin(), blocks.end(), 0);
  report(name, workers, [&](const Context& context, int) {
    opsmith::paged_attention(context, query, keys, values, {blocks.data(), {1, length / 16}},
                             {&length, {1}}, out);
  });
}

}  // namespace

int main(int count, char** arguments) {
  const int workers = count > 1 ? static_cast<int>(std::strtol(arguments[1], nullptr, 10)) : 64;
  std::printf("Predicted for %d workers, by a model that ignores memory bandwidth.\n\n", workers);
  std::printf("| %-44s | one thread ms | predicted ms | serial ms | phases | speed-up |\n", "work");
  std::printf("|---|---|---|---|---|---|\n");
  report_training("training step, 26 tables, uniform ids", workers, 26, 2048, false);
  report_training("training step, 26 tables, Zipf ids", workers, 26, 2048, true);
  report_training("training step, 1 table, Zipf ids", workers, 1, 26 * 2048, true);
  report_linear("linear, 512 x 4096 x 4096, float32", workers, 4096, 4096, false);
  report_linear("linear, 512 x 4096 x 4096, int8", workers, 4096, 4096, true);
  report_linear("linear, 512 x 1024 x 1024, float32", workers, 1024, 1024, false);
  report_linear("linear, 512 x 1024 x 1024, int8", workers, 1024, 1024, true);
  report_attention("paged attention, 512 tokens", workers, 512);
  report_attention("paged attention, 8192 tokens", workers, 8192);
}
