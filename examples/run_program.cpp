// Runs a saved text model on one sequence, with no Python or PyTorch.
//
//     run_program FILE 101,7592,102 1,1,1
//
// Each list is one int64 input of shape [1, length], such as token ids and then their mask.
// search_sentences.py saves such a model, and prints the command for its query.

#include <opsmith/error.h>
#include <opsmith/memory.h>
#include <opsmith/program.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <iostream>
#include <string_view>
#include <vector>

namespace {

std::vector<int64_t> numbers_in(std::string_view list) {
  std::vector<int64_t> numbers;
  for (const char *next = list.data(), *end = next + list.size();; ++next) {
    const auto [rest, error] = std::from_chars(next, end, numbers.emplace_back());
    if (error != std::errc() || (rest != end && *rest != ','))
      throw opsmith::Error("'" + std::string(list) + "' is not a list of integers, such as 1,2,3");
    if (rest == end) return numbers;
    next = rest;
  }
}

}  // namespace

int main(int count, char** arguments) try {
  using namespace opsmith;
  if (count < 3) throw Error("usage: run_program FILE LIST ...");
  const OpenMpContext context;
  const Program program = Program::load(context, arguments[1]);

  std::vector<std::vector<int64_t>> lists;
  std::vector<ConstView> inputs;
  for (int i = 2; i < count; ++i) {
    const std::vector<int64_t>& list = lists.emplace_back(numbers_in(arguments[i]));
    inputs.emplace_back(list.data(), Dims{1, std::ssize(list)});
  }

  // A server would give each of its threads a runner, and keep it from one request to the next.
  Runner runner(program);
  const Graph& graph = program.graph();
  std::vector<Buffer> memory;
  std::vector<View> outputs;
  for (const Dims& shape : runner.output_shapes(context, inputs)) {
    const DType dtype = graph.type(graph.outputs()[outputs.size()].value).dtype;
    outputs.emplace_back(memory.emplace_back(shape.product() * size_of(dtype)).data(), dtype,
                         shape);
  }
  runner.run(context, inputs, outputs);
  const auto start = std::chrono::steady_clock::now();
  runner.run(context, inputs, outputs);
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start;

  for (size_t i = 0; i < outputs.size(); ++i) {
    std::cout << graph.outputs()[i].name << " has " << outputs[i].elements() << " elements:";
    const int64_t shown = outputs[i].dtype() == DType::float32 ? outputs[i].elements() : 0;
    for (int64_t k = 0; k < std::min<int64_t>(shown, 5); ++k)
      std::cout << ' ' << outputs[i].as<float>()[k];
    std::cout << (shown > 5 ? " ...\n" : "\n");
  }
  std::cout << "A run took " << taken.count() << " ms.\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
