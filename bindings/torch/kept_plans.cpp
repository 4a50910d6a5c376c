#include "kept_plans.h"

#include <list>
#include <optional>

#include "handles.h"
#include "runtime/schedule.h"

namespace opsmith::bindings {
namespace {

// A layer that sees more than these forgets the ones that it has used least recently.
constexpr size_t most_settings = 4;
constexpr size_t most_shapes = 16;

/// Finds an entry or adds `make()`, and moves it to the front.
template <class Entry>
Entry& find_or_add(std::list<Entry>& entries, size_t most, const auto& matches, const auto& make) {
  if (const auto found = std::ranges::find_if(entries, matches); found != entries.end()) {
    entries.splice(entries.begin(), entries, found);
  } else {
    entries.push_front(make());
    if (entries.size() > most) entries.pop_back();
  }
  return entries.front();
}

class KeptPlans {
 public:
  /// Threads do not wait for each other here, so a fork cannot leave a child waiting either.
  std::optional<Plan> plan_for(const LayerArguments& call, FunctionRef<PreparedLayer()> prepare) {
    const std::unique_lock lock(*mutex_, std::try_to_lock);
    if (!lock) return std::nullopt;
    const Context& context = torch_context();
    std::array<uint64_t, packed_header_bytes / 8> header;
    std::memcpy(header.data(), call.packed.data(), sizeof header);
    const PlanKey weights(call.packed.data(), call.packed, header, call.bias);
    const std::span bias(call.bias.as<std::byte>(), call.bias.bytes());
    Settings& settings = find_or_add(
        settings_, most_settings,
        [&](const Settings& known) {
          return known.weights == weights && known.others == call.settings &&
                 (bias.empty() || std::memcmp(known.bias.data(), bias.data(), bias.size()) == 0);
        },
        [&] { return Settings{weights, call.settings, {bias.begin(), bias.end()}, prepare()}; });

    const PlanKey layouts(call.x, ConstView(call.out), call.residual, context.threads());
    const auto plan = [&](const auto& layer) {
      return layer.plan(context, call.x, call.out, call.residual);
    };
    return find_or_add(
               settings.shapes, most_shapes,
               [&](const Shapes& known) { return known.layouts == layouts; },
               [&] { return Shapes{layouts, std::visit(plan, settings.layer)}; })
        .plan;
  }

 private:
  struct Shapes {
    PlanKey layouts;
    Plan plan;
  };
  struct Settings {
    PlanKey weights;
    PlanKey others;
    std::vector<std::byte> bias;
    PreparedLayer layer;
    std::list<Shapes> shapes{};
  };

  std::unique_ptr<std::mutex> mutex_ = std::make_unique<std::mutex>();
  std::list<Settings> settings_;
};

Handles<KeptPlans>& all_kept_plans() {
  static Handles<KeptPlans> handles("a layer's plans");
  return handles;
}

Tensor new_plans() { return all_kept_plans().add({}); }

}  // namespace

void PlanKey::add(const ConstView& view) {
  add(view.present() ? 1 + view.rank() + 256 * static_cast<int>(view.dtype()) : 0);
  for (int axis = 0; axis < view.rank(); ++axis) {
    add(view.size(axis));
    add(view.stride(axis));
  }
}

void PlanKey::add(const Convolution& convolution) {
  const auto& [window, groups, transposed, output_padding] = convolution;
  const auto& [size, stride, dilation, before, after] = window;
  add(std::array{size, stride, dilation, before, after, output_padding});
  add(groups);
  add(transposed);
}

void PlanKey::add(const StaticQuantization& quantization) {
  const auto& [input_scale, input_zero, output_scale, output_zero, min, max, requantization] =
      quantization;
  add(std::array{input_scale, output_scale});
  add(std::array{input_zero, output_zero, min, max});
  add(requantization);
}

bool run_kept_plan(const OptionalTensor& plans, const LayerArguments& call,
                   FunctionRef<PreparedLayer()> prepare) {
  // What cannot be compared is left to the plain call, which also reports anything that is wrong.
  if (!plans || !call.bias.contiguous() || !call.packed.contiguous() ||
      call.packed.bytes() < packed_header_bytes)
    return false;
  // A tool that records calls may replay one after its layer is gone. Plans only save time.
  const auto kept = all_kept_plans().find(*plans);
  const std::optional<Plan> plan = kept ? kept->plan_for(call, prepare) : std::nullopt;
  if (!plan) return false;
  run_in_scratch(torch_context(), plan->schedule(), {call.x.data(), call.residual.data()},
                 {call.out.data()});
  return true;
}

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) { m.def("_new_plans() -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_new_plans", TORCH_BOX(&new_plans));
}

}  // namespace opsmith::bindings
