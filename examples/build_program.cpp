// Builds a small text classifier as a graph, and saves it. run_program.cpp runs the file.
//
//     build_program FILE

#include <opsmith/error.h>
#include <opsmith/program.h>

#include <cmath>
#include <iostream>
#include <vector>

int main(int count, char** arguments) try {
  using namespace opsmith;
  if (count != 2) throw Error("usage: build_program FILE");
  constexpr int64_t words = 100, width = 16, classes = 3;
  std::vector<float> table(words * width), weights(classes * width);
  for (auto* values : {&table, &weights}) {
    for (size_t i = 0; i < values->size(); ++i) (*values)[i] = std::sin(static_cast<float>(i * i));
  }

  Graph graph;
  const Size batch = graph.symbol({"batch"}), length = graph.symbol({"length", 1, 512});
  const Value ids = graph.input("ids", DType::int64, {batch, length});
  const Value mask = graph.input("mask", DType::int64, {batch, length});
  Value x = graph.add(
      {.op = Op::lookup, .inputs = {graph.constant({table.data(), {words, width}}), ids}});
  const Value kept = graph.reshape(graph.cast(mask, DType::float32), {batch, length, 1});
  x = graph.add({.op = Op::reduce, .inputs = {graph.apply(Function::mul, {x, kept})}, .axes = {1}});
  x = graph.add({.op = Op::normalize, .inputs = {graph.reshape(x, {batch, width})}});
  x = graph.add({.op = Op::linear,
                 .inputs = {x, graph.constant({weights.data(), {classes, width}})},
                 .weight_format = WeightFormat{NumberFormat::int8}});
  graph.output(graph.add({.op = Op::softmax, .inputs = {x}, .axis = 1}), "probabilities");

  const OpenMpContext context;
  const Program program(context, graph);
  program.save(context, arguments[1]);
  std::cout << program.describe();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
