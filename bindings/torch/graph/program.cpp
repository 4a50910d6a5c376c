// Programs. Python hands over a graph as text, and gets a handle.

#include "opsmith/program.h"

#include <charconv>
#include <chrono>
#include <tuple>

#include "graph/file/graph_text.h"
#include "graph/names.h"
#include "graph/shared_program.h"
#include "ops/common/fingerprint.h"

namespace opsmith::bindings {
namespace {

using Strings = std::vector<std::string>;

Handles<Calibration> calibrations("a calibration");

Rewrites rewrites_without(const Strings& names) {
  Rewrites rewrites;
  for (const std::string& name : names) {
    rewrites.*choose<bool Rewrites::*>(Check("compile"), "a rewrite", name,
                                       {{"simplify", &Rewrites::simplify},
                                        {"fold_constants", &Rewrites::fold_constants},
                                        {"fold_norms", &Rewrites::fold_norms},
                                        {"fuse_patterns", &Rewrites::fuse_patterns},
                                        {"fuse_epilogues", &Rewrites::fuse_epilogues},
                                        {"join_products", &Rewrites::join_products},
                                        {"fuse_maps", &Rewrites::fuse_maps},
                                        {"fuse_quantization", &Rewrites::fuse_quantization},
                                        {"channels_last", &Rewrites::channels_last},
                                        {"reuse_memory", &Rewrites::reuse_memory},
                                        {"slice_batches", &Rewrites::slice_batches}}) = false;
  }
  return rewrites;
}

/// The graph names each array by its position. `rows` and `ids` have an entry for each table, or
/// none at all.
Tensor compile_program(const std::string& text, const Tensors& arrays, const std::string& ranges,
                       const Strings& without, bool for_calibration, const Tensors& rows,
                       const std::vector<OptionalTensor>& ids) {
  std::vector<TableRows> tables;
  for (size_t t = 0; t < rows.size(); ++t) tables.push_back({view_of(rows[t]), view_of(ids.at(t))});
  Graph graph = graph::graph_from_text(text, [&](const std::string& name, bool) {
    size_t position = arrays.size();
    std::from_chars(name.data(), name.data() + name.size(), position);
    Check("compile").that(position < arrays.size(), "there is no array {}", name);
    return Constant{view_of(arrays[position])};
  });
  return programs.add(std::make_shared<SharedProgram>(Program(
      torch_context(), std::move(graph),
      {rewrites_without(without), graph::ranges_from_text(ranges), for_calibration, tables})));
}

Tensor load_program(const std::string& path, const std::string& tables, int64_t cache_bytes) {
  const auto placement = choose<TablePlace>(
      Check("load"), "tables", tables,
      {{"memory", TablePlace::memory}, {"mapped", TablePlace::mapped}, {"disk", TablePlace::disk}});
  return programs.add(std::make_shared<SharedProgram>(
      Program::load(torch_context(), path, {placement, cache_bytes})));
}

void save_program(const Tensor& handle, const std::string& path) {
  (*programs[handle])->program.save(torch_context(), path);
}

std::string describe_program(const Tensor& handle) {
  return (*programs[handle])->program.describe();
}

/// The notes, the inputs' names, how many outputs there are, and the type of each input and output.
std::tuple<std::string, Strings, int64_t, Strings> interface_of_program(const Tensor& handle) {
  const auto shared = *programs[handle];
  const Graph& graph = shared->program.graph();
  Strings names, types;
  const auto add_type = [&](Value value) {
    types.push_back(
        format_text("{} {}", graph.type(value).dtype, graph::text_of(graph.type(value).shape)));
  };
  for (const Value input : graph.inputs()) {
    names.push_back(graph.node(input).name);
    add_type(input);
  }
  for (const GraphOutput& output : graph.outputs()) add_type(output.value);
  return {graph.notes, names, std::ssize(graph.outputs()), types};
}

/// `weights` is not read. It is one of the model's, so that autograd knows of them.
Tensors run_program(const Tensor& handle, const Tensors& inputs,
                    const OptionalTensor& /*weights*/) {
  return (*programs[handle])->with_runner(inputs, [](Runner& runner, auto& views, auto& outputs) {
    runner.run(torch_context(), views, outputs);
  });
}

std::tuple<Tensors, Strings, Strings, std::vector<double>> profile_program(const Tensor& handle,
                                                                           const Tensors& inputs) {
  const auto shared = *programs[handle];
  Strings names, operators;
  std::vector<double> seconds;
  Tensors results = shared->with_runner(inputs, [&](Runner& runner, auto& views, auto& outputs) {
    for (const NodeTime& time : runner.profile(torch_context(), views, outputs)) {
      const Node* node = time.node == no_value ? nullptr : &runner.graph().node(time.node);
      names.push_back(node != nullptr ? node->name : "the outputs");
      operators.push_back(node != nullptr ? graph::summary_of(*node) : "copy");
      seconds.push_back(time.seconds);
    }
  });
  return {results, names, operators, seconds};
}

/// For the benchmark: what a C++ server's thread does. Each of `inputs` has the requests along its
/// first axis. Returns the seconds that each call took.
Tensor time_requests(const Tensor& handle, const Tensors& inputs, double seconds) {
  using Clock = std::chrono::steady_clock;
  const SerialContext context(torch_context().isa());
  Runner runner((*programs[handle])->program);
  const std::vector<ConstView> all = views_of(inputs);
  std::vector<ConstView> request = all;
  const auto choose_request = [&](int64_t number) {
    for (size_t i = 0; i < all.size(); ++i) {
      Check("time_requests")
          .that(all[i].elements() > 0 && all[i].rank() > 0 && all[i].contiguous(),
                "input {} has no contiguous requests", i);
      request[i] = {all[i].as<std::byte>() + number % all[i].size(0) * all[i].byte_stride(0),
                    all[i].dtype(),
                    Dims(std::span(all[i].shape().begin() + 1, all[i].shape().end()))};
    }
  };
  choose_request(0);
  const Tensors results = new_outputs(runner, request);
  std::vector<View> outputs;
  for (const Tensor& result : results) outputs.push_back(mutable_view_of(result));
  const auto times = std::make_shared<std::vector<double>>();
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  for (auto start = Clock::now(); start < deadline; start = Clock::now()) {
    choose_request(std::ssize(*times));
    runner.run(context, request, outputs);
    times->push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  return tensor_over(*times, ScalarType::Double, times);
}

Tensor new_calibration() { return calibrations.add({}); }

Tensors calibrate_program(const Tensor& handle, const Tensors& inputs, const Tensor& calibration) {
  return (*programs[handle])->with_runner(inputs, [&](Runner& runner, auto& views, auto& outputs) {
    runner.calibrate(torch_context(), views, outputs, *calibrations[calibration]);
  });
}

std::string calibrated_ranges(const Tensor& calibration) {
  return graph::ranges_to_text(calibrations[calibration]->ranges());
}

/// PyTorch does not count a write through `.data` or NumPy, so only a hash of all the bytes notices
/// every change.
int64_t fingerprint(const Tensors& tensors) {
  return static_cast<int64_t>(fingerprint_of(torch_context(), views_of(tensors)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def(
      "_compile_program(str graph, Tensor[] arrays, str ranges, str[] without, "
      "bool for_calibration, Tensor[] rows, Tensor?[] ids) -> Tensor");
  m.def("_load_program(str path, str tables, int cache_bytes) -> Tensor");
  m.def("_save_program(Tensor program, str path) -> ()");
  m.def("_describe_program(Tensor program) -> str");
  m.def("_program_interface(Tensor program) -> (str, str[], int, str[])");
  m.def("_run_program(Tensor program, Tensor[] inputs, Tensor? weights) -> Tensor[]");
  m.def("_profile_program(Tensor program, Tensor[] inputs) -> (Tensor[], str[], str[], float[])");
  m.def("_time_requests(Tensor program, Tensor[] inputs, float seconds) -> Tensor");
  m.def("_new_calibration() -> Tensor");
  m.def("_calibrate_program(Tensor program, Tensor[] inputs, Tensor calibration) -> Tensor[]");
  m.def("_calibrated_ranges(Tensor calibration) -> str");
  m.def("_fingerprint(Tensor[] tensors) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_compile_program", TORCH_BOX(&compile_program));
  m.impl("_load_program", TORCH_BOX(&load_program));
  m.impl("_new_calibration", TORCH_BOX(&new_calibration));
  m.impl("_fingerprint", TORCH_BOX(&fingerprint));
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CPU, m) {
  m.impl("_save_program", TORCH_BOX(&save_program));
  m.impl("_describe_program", TORCH_BOX(&describe_program));
  m.impl("_program_interface", TORCH_BOX(&interface_of_program));
  m.impl("_run_program", TORCH_BOX(&run_program));
  m.impl("_profile_program", TORCH_BOX(&profile_program));
  m.impl("_time_requests", TORCH_BOX(&time_requests));
  m.impl("_calibrate_program", TORCH_BOX(&calibrate_program));
  m.impl("_calibrated_ranges", TORCH_BOX(&calibrated_ranges));
}

}  // namespace opsmith::bindings
