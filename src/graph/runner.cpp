#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <utility>

#include "base/overlap.h"
#include "graph/compiled.h"
#include "graph/histogram.h"
#include "graph/live_program.h"
#include "graph/run_plan.h"
#include "graph/symbols.h"
#include "ops/common/contiguous.h"
#include "opsmith/program.h"
#include "runtime/caches.h"

namespace opsmith {

class Runner::State {
 public:
  State(std::shared_ptr<const graph::LiveProgram> program, const RunnerOptions& options)
      : compiled(program->compiled()), program_(std::move(program)), options_(options) {
    Check("program").that(options.most_plans >= 1, "most_plans must be at least 1, got {}",
                          options.most_plans);
  }

  graph::RunPlan& plan_for(const Context& context, std::span<const ConstView> inputs) {
    Check("program").that(context.isa() == compiled->isa,
                          "it was made for {}, so it cannot run on {}", name_of(compiled->isa),
                          name_of(context.isa()));
    if (!program_->is_latest(compiled.get())) {
      plans_.clear();
      compiled = program_->compiled();
    }
    graph::count_ids(compiled->graph, inputs, counts_);
    const auto found = std::ranges::find_if(plans_, [&](const Kept& kept) {
      return kept.threads == context.threads() && kept.counts == counts_ && suits(kept, inputs);
    });
    if (found != plans_.end()) {
      plans_.splice(plans_.begin(), plans_, found);
    } else {
      plans_.push_front(
          {context.threads(),
           {inputs.begin(), inputs.end()},
           counts_,
           graph::RunBuilder(context, *compiled, options_.most_bytes, options_.surroundings)
               .build(inputs, counts_)});
      if (std::ssize(plans_) > options_.most_plans) plans_.pop_back();
    }
    return plans_.front().plan;
  }

  /// Returns the plan with its addresses set.
  const graph::RunPlan& bind(const Context& context, std::span<const ConstView> inputs,
                             std::span<const View> outputs) {
    graph::RunPlan& plan = plan_for(context, inputs);
    check_arrays(plan, inputs, outputs);
    if (memory.data() == nullptr || memory.bytes() < plan.bytes()) {
      // The old memory goes first, so that the two are never held together.
      memory = Buffer();
      memory = Buffer(plan.bytes());
    }
    plan.bind(inputs, outputs, memory.data());
    return plan;
  }

  void run_calls(const Context& context, const graph::RunPlan& plan, int64_t first,
                 int64_t end) const {
    // A run that fits one core's cache takes about ten microseconds. Between cores that share no
    // cache, handing each result over made that half as long again.
    const bool is_short = plan.cost <= static_cast<double>(cache_sizes().second);
    const SerialContext serial(context.isa());
    plan.run(is_short ? serial : context, first, end, memory);
  }

  /// The revision that the plans are for.
  std::shared_ptr<const graph::Compiled> compiled;
  /// The arena and then the workspace, which all the plans share.
  Buffer memory;

 private:
  struct Kept {
    int threads;
    std::vector<ConstView> inputs;
    std::vector<int64_t> counts;
    graph::RunPlan plan;
  };

  bool suits(const Kept& kept, std::span<const ConstView> inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const ConstView &planned = kept.inputs[i], &given = inputs[i];
      if (planned.present() != given.present() || planned.dtype() != given.dtype() ||
          planned.strides() != given.strides())
        return false;
      const Symbol* loose = compiled->loose[i];
      if (loose == nullptr) {
        if (planned.shape() != given.shape()) return false;
        continue;
      }
      const int64_t length = given.size(0);
      const auto first_alike = std::ranges::find(compiled->loose, loose) - compiled->loose.begin();
      if (length < loose->min || length > std::min(loose->max, max_elements) ||
          length != inputs[first_alike].size(0) ||
          graph::room_for(length) != graph::room_for(planned.size(0)))
        return false;
    }
    return true;
  }

  void check_arrays(const graph::RunPlan& plan, std::span<const ConstView> inputs,
                    std::span<const View> outputs) const {
    const Check check("program");
    check.that(outputs.size() == plan.output_shapes.size(), "it has {} outputs, got {}",
               plan.output_shapes.size(), outputs.size());
    for (const ConstView& input : inputs) check.has_address("an input", input);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Graph& graph = compiled->graph;
      check.output("an output", outputs[i], graph.type(graph.outputs()[i].value).dtype,
                   plan.output_shapes[i]);
      check.has_address("an output", outputs[i]);
      const Extent own = extent_of(outputs[i]);
      const auto meets = [&](const ConstView& other) {
        const Extent extent = extent_of(other);
        return extent.begin < own.end && own.begin < extent.end && overlap(outputs[i], other);
      };
      check.that(
          std::ranges::none_of(inputs, meets) && std::ranges::none_of(outputs.first(i), meets),
          "output {} overlaps an input or another output", i);
    }
  }

  std::shared_ptr<const graph::LiveProgram> program_;
  RunnerOptions options_;
  std::vector<int64_t> counts_;
  std::list<Kept> plans_;  ///< The one that was used last comes first.
};

Runner::Runner(Program program, const RunnerOptions& options)
    : state_(std::make_unique<State>(std::move(program.live_), options)) {}
Runner::Runner(Runner&&) noexcept = default;
Runner& Runner::operator=(Runner&&) noexcept = default;
Runner::~Runner() = default;

std::span<const Dims> Runner::output_shapes(const Context& context,
                                            std::span<const ConstView> inputs) {
  return state_->plan_for(context, inputs).output_shapes;
}

void Runner::run(const Context& context, std::span<const ConstView> inputs,
                 std::span<const View> outputs) {
  const graph::RunPlan& plan = state_->bind(context, inputs, outputs);
  state_->run_calls(context, plan, 0, std::ssize(plan.calls));
}

std::vector<NodeTime> Runner::profile(const Context& context, std::span<const ConstView> inputs,
                                      std::span<const View> outputs) {
  const graph::RunPlan& plan = state_->bind(context, inputs, outputs);
  // In a batch that is taken in slices, a node has a turn for each.
  std::map<Value, double> seconds;
  const auto nodes = plan.call_nodes.begin();
  for (int64_t first = 0, end = 0; first < std::ssize(plan.calls); first = end) {
    while (end < std::ssize(plan.calls) && nodes[end] == nodes[first]) ++end;
    const auto start = std::chrono::steady_clock::now();
    state_->run_calls(context, plan, first, end);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    seconds[nodes[first]] += taken.count();
  }
  std::vector<NodeTime> times;
  times.reserve(seconds.size());
  for (const auto& [node, taken] : seconds)
    times.push_back({node < std::ssize(graph().nodes()) ? node : no_value, taken});
  return times;
}

void Runner::calibrate(const Context& context, std::span<const ConstView> inputs,
                       std::span<const View> outputs, Calibration& calibration) {
  const graph::RunPlan& plan = state_->bind(context, inputs, outputs);
  const graph::Compiled& compiled = *state_->compiled;
  int64_t done = 0;
  for (size_t i = 0; i < compiled.observed.size(); ++i) {
    const auto [value, only_for_layers] = compiled.observed[i];
    const int64_t end = std::ranges::upper_bound(plan.call_nodes, value) - plan.call_nodes.begin();
    state_->run_calls(context, plan, std::exchange(done, end), end);
    const graph::Slot& slot = plan.observed[i];
    const Contiguous values(context, plan.view_of(slot.permuted(slot.order())));
    auto& seen = calibration.seen_[compiled.graph.node(value).name];
    if (!seen) seen = std::make_shared<graph::Histogram>(only_for_layers);
    seen->add({values.as<float>(), static_cast<size_t>(values.elements())});
  }
  state_->run_calls(context, plan, done, std::ssize(plan.calls));
}

const Graph& Runner::graph() const { return state_->compiled->graph; }

int64_t Runner::memory_bytes() const { return state_->memory.bytes(); }

CalibratedRanges Calibration::ranges() const {
  CalibratedRanges ranges;
  for (const auto& [name, seen] : seen_) {
    if (const auto codes = seen->best_codes()) ranges[name] = {*codes, seen->only_for_layers};
  }
  return ranges;
}

}  // namespace opsmith
