// Serves a recommender on two threads of its own while a third applies the trainer's deltas, with
// no Python or PyTorch.
//
//     serve_recommender FOLDER [memory|mapped|disk]
//
// FOLDER has base.safetensors, and has or soon gets delta-1.safetensors and so on, as build/demo
// does after `make demo`. The server stops when no delta has come for a second. Its requests are
// random, for a model that takes any dense features first, and then ids and their bags.

#include <opsmith/error.h>
#include <opsmith/program.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <future>
#include <iostream>
#include <map>
#include <random>
#include <thread>
#include <vector>

namespace {

using namespace opsmith;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// One sample, with up to five ids for each key. A real server would parse this from its client.
class Request {
 public:
  Request(const Graph& graph, std::mt19937_64& random) {
    const auto lookup = std::ranges::find(graph.nodes(), Op::embedding, &Node::op);
    if (lookup == graph.nodes().end()) throw Error("this program has no embedding tables");
    std::vector<int64_t> limits(lookup->keys, INT64_MAX);
    for (const Feature& feature : lookup->features) {
      const int64_t count = graph.tables()[feature.table].id_count.value_or(INT64_MAX);
      limits[feature.key] = std::min(limits[feature.key], count);
    }
    if (!lookup->by_lengths) bags_.push_back(0);
    for (const int64_t limit : limits) {
      const auto length = static_cast<int64_t>(random() % 6);
      for (int64_t i = 0; i < length; ++i) ids_.push_back(static_cast<int64_t>(random() % limit));
      bags_.push_back(lookup->by_lengths ? length : std::ssize(ids_));
    }
    for (const Value input : graph.inputs()) {
      const ValueType& type = graph.type(input);
      if (type.dtype != DType::float32) continue;
      dense_.assign(type.shape.back().evaluate([](std::string_view) { return 1; }), 0.5F);
      inputs.emplace_back(dense_.data(), Dims{1, std::ssize(dense_)});
    }
    for (const std::vector<int64_t>* numbers : {&ids_, &bags_}) {
      // Each input has the type that it had in the example from which the model was compiled.
      const size_t place = std::min(inputs.size(), graph.inputs().size() - 1);
      if (graph.type(graph.inputs()[place]).dtype == DType::int32)
        inputs.emplace_back(narrow_.emplace_back(numbers->begin(), numbers->end()));
      else
        inputs.emplace_back(*numbers);
    }
  }

  std::vector<ConstView> inputs;

 private:
  std::vector<float> dense_;
  std::vector<int64_t> ids_, bags_;
  std::vector<std::vector<int32_t>> narrow_;
};

/// Returns each request's microseconds. Threads share the program, and each has its own runner.
std::vector<double> serve(const Program& program, uint64_t seed, const std::atomic<bool>& stop) {
  const SerialContext context;
  Runner runner(program);
  std::mt19937_64 random(seed);
  std::vector<float> scores;
  std::vector<double> times;
  while (!stop || times.empty()) {
    const Request request(program.graph(), random);
    const Clock::time_point start = Clock::now();
    const Dims shape = runner.output_shapes(context, request.inputs)[0];
    scores.resize(shape.product());
    runner.run(context, request.inputs, {{View(scores.data(), shape)}});
    times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  return times;
}

/// A delta appears under its name only once it is whole, so the folder can simply be polled.
void follow_the_trainer(Program& program, const std::filesystem::path& folder) {
  const SerialContext context;
  for (Clock::time_point last = Clock::now(); Clock::now() - last < 1s;) {
    std::this_thread::sleep_for(50ms);
    const int64_t next = program.revision().value_or(Revision{}).number + 1;
    const std::filesystem::path delta = folder / ("delta-" + std::to_string(next) + ".safetensors");
    if (!exists(delta)) continue;
    try {
      program.apply_delta(context, delta);
      std::cout << "Applied delta " << next << ".\n";
      last = Clock::now();
    } catch (const Error& error) {
      std::cerr << error.what() << '\n';  // Nothing has changed, so the requests go on.
      return;
    }
  }
}

}  // namespace

int main(int count, char** arguments) try {
  const std::map<std::string, TablePlace> places{
      {"memory", TablePlace::memory}, {"mapped", TablePlace::mapped}, {"disk", TablePlace::disk}};
  const std::string place = count > 2 ? arguments[2] : "mapped";
  if (count < 2 || !places.contains(place))
    throw Error("usage: serve_recommender FOLDER [memory|mapped|disk]");
  const std::filesystem::path folder = arguments[1];
  Program program =
      Program::load(SerialContext(), folder / "base.safetensors", {.tables = places.at(place)});

  std::atomic<bool> stop = false;
  std::future<std::vector<double>> threads[] = {
      std::async(std::launch::async, [&] { return serve(program, 1, stop); }),
      std::async(std::launch::async, [&] { return serve(program, 2, stop); })};
  follow_the_trainer(program, folder);
  stop = true;

  std::vector<double> times;
  for (auto& thread : threads) std::ranges::copy(thread.get(), std::back_inserter(times));
  std::ranges::sort(times);
  std::cout << times.size() << " requests: median " << times[times.size() / 2] << " us, p99 "
            << times[times.size() * 99 / 100] << " us.\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
