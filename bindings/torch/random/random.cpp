#include "opsmith/random.h"

#include "placement.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

RandomEngine engine_named(const Check& check, std::string_view name) {
  using enum RandomEngine;
  return choose<RandomEngine>(check, "engine", name,
                              {{"philox", philox},
                               {"threefry2x32", threefry2x32},
                               {"threefry2x64", threefry2x64},
                               {"threefry4x32", threefry4x32},
                               {"threefry4x64", threefry4x64},
                               {"xorwow", xorwow},
                               {"mrg32k3a", mrg32k3a},
                               {"mt19937", mt19937}});
}

/// `state` holds the bits of the seed, the subsequence and the offset. The offset advances.
template <class On>
void draw_into(const Tensor& out, const Tensor& state, const std::string& engine,
               const std::string& distribution, double first, double second,
               const OptionalTensor& weights) {
  const Check check("draw");
  const On on(check, out);
  on.require_on_cpu("state", state);
  on.require_on_cpu("weights", weights);
  const View place = mutable_view_of(state);
  check.output("state", place, DType::int64, {3});
  auto* numbers = place.as<uint64_t>();
  const auto chosen = choose<Distribution>(check, "distribution", distribution,
                                           {{"bits", RandomBits{}},
                                            {"uniform", Uniform{first, second}},
                                            {"normal", Normal{first, second}},
                                            {"log_normal", LogNormal{first, second}},
                                            {"bernoulli", Bernoulli{first}},
                                            {"poisson", Poisson{first}},
                                            {"discrete", Discrete{view_of(weights)}}});
  numbers[2] =
      draw(on.executor(), {numbers[0], numbers[1], numbers[2], engine_named(check, engine)}, chosen,
           mutable_view_of(out));
}

void sobol_into(const Tensor& out, const Tensor& directions, int64_t bits, int64_t first,
                const OptionalTensor& shifts, bool normal) {
  Check("sobol").that(first >= 0 && bits == static_cast<int>(bits),
                      "first and bits cannot be {} and {}", first, bits);
  sobol(torch_context(), view_of(directions), mutable_view_of(out),
        {static_cast<int>(bits), static_cast<uint64_t>(first), view_of(shifts), normal});
}

Tensor dropped(const Tensor& x, const Tensor& seed, double p) {
  const ConstView input = view_of(x);
  Tensor out = new_tensor(input.shape(), x);
  dropout(torch_context(), input, mutable_view_of(out),
          {p, static_cast<uint64_t>(scalar_of<int64_t>(Check("dropout"), "seed", seed))});
  return out;
}

const Family random_family{
    bind<dropped>("dropout(Tensor x, Tensor seed, float p) -> Tensor"),
    bind<draw_into<OnCpu>, draw_into<OnGpu>>(
        "draw_into(Tensor(a!) out, Tensor(b!) state, str engine, str distribution, float first=0, "
        "float second=1, Tensor? weights=None) -> ()"),
    bind<sobol_into>("sobol_into(Tensor(a!) out, Tensor directions, int bits, SymInt first=0, "
                     "Tensor? shifts=None, bool normal=False) -> ()"),
};

}  // namespace
}  // namespace opsmith::bindings
