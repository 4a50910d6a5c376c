// Programs. Python hands over a graph as text, and gets a handle.

#include "opsmith/program.h"

#include <charconv>
#include <mutex>
#include <tuple>

#include "graph/file/graph_text.h"
#include "graph/names.h"
#include "handles.h"
#include "ops/common/fingerprint.h"

namespace opsmith::bindings {
namespace {

using Strings = std::vector<std::string>;

/// A program, and the runners that no call is using.
class SharedProgram {
 public:
  explicit SharedProgram(Program made) : program(std::move(made)) {}

  /// Calls `body(runner, inputs, outputs)` with new outputs, and returns those.
  Tensors with_runner(const Tensors& inputs, const auto& body) {
    // The runner goes back even after an error, so that a refused input costs no plans.
    const std::unique_ptr<Runner, GiveBack> runner(take().release(), {this});
    const std::vector<ConstView> views = views_of(inputs);
    const Graph& graph = program.graph();
    Tensors results;
    std::vector<View> outputs;
    for (const Dims& shape : runner->output_shapes(torch_context(), views)) {
      const DType dtype = graph.type(graph.outputs()[results.size()].value).dtype;
      results.push_back(new_tensor(shape, dtype));
      outputs.push_back(mutable_view_of(results.back()));
    }
    body(*runner, views, outputs);
    return results;
  }

  const Program program;

 private:
  struct GiveBack {
    void operator()(Runner* runner) const {
      const std::scoped_lock lock(owner->mutex_);
      owner->idle_.emplace_back(runner);
    }
    SharedProgram* owner;
  };

  std::unique_ptr<Runner> take() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::make_unique<Runner>(program);
    std::unique_ptr<Runner> runner = std::move(idle_.back());
    idle_.pop_back();
    return runner;
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<Runner>> idle_;
  ForkGuard guard_ = hold_during_fork(mutex_);
};

Handles<std::shared_ptr<SharedProgram>> programs("a program");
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
                                        {"reuse_memory", &Rewrites::reuse_memory}}) = false;
  }
  return rewrites;
}

/// The graph names each array by its position.
Tensor compile_program(const std::string& text, const Tensors& arrays, const std::string& ranges,
                       const Strings& without, bool for_calibration) {
  Graph graph = graph::graph_from_text(text, [&](const std::string& name) {
    size_t position = arrays.size();
    std::from_chars(name.data(), name.data() + name.size(), position);
    Check("compile").that(position < arrays.size(), "there is no array {}", name);
    return Constant{view_of(arrays[position])};
  });
  return programs.add(std::make_shared<SharedProgram>(
      Program(torch_context(), std::move(graph),
              {rewrites_without(without), graph::ranges_from_text(ranges), for_calibration})));
}

Tensor load_program(const std::string& path) {
  return programs.add(std::make_shared<SharedProgram>(Program::load(torch_context(), path)));
}

void save_program(const Tensor& handle, const std::string& path) {
  (*programs[handle])->program.save(torch_context(), path);
}

std::string describe_program(const Tensor& handle) {
  return (*programs[handle])->program.describe();
}

/// The graph's notes, the names of its inputs, and how many outputs it has.
std::tuple<std::string, Strings, int64_t> interface_of_program(const Tensor& handle) {
  const auto shared = *programs[handle];
  const Graph& graph = shared->program.graph();
  Strings names;
  for (const Value input : graph.inputs()) names.push_back(graph.node(input).name);
  return {graph.notes, names, std::ssize(graph.outputs())};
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
      const Node* node = time.node == no_value ? nullptr : &shared->program.graph().node(time.node);
      names.push_back(node != nullptr ? node->name : "the outputs");
      operators.push_back(node != nullptr ? graph::summary_of(*node) : "copy");
      seconds.push_back(time.seconds);
    }
  });
  return {results, names, operators, seconds};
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
      "bool for_calibration) -> Tensor");
  m.def("_load_program(str path) -> Tensor");
  m.def("_save_program(Tensor program, str path) -> ()");
  m.def("_describe_program(Tensor program) -> str");
  m.def("_program_interface(Tensor program) -> (str, str[], int)");
  m.def("_run_program(Tensor program, Tensor[] inputs, Tensor? weights) -> Tensor[]");
  m.def("_profile_program(Tensor program, Tensor[] inputs) -> (Tensor[], str[], str[], float[])");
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
  m.impl("_calibrate_program", TORCH_BOX(&calibrate_program));
  m.impl("_calibrated_ranges", TORCH_BOX(&calibrated_ranges));
}

}  // namespace opsmith::bindings
