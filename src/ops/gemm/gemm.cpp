#include "opsmith/gemm.h"

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "ops/common/planned_copies.h"
#include "ops/gemm/operands.h"
#include "ops/gemm/unpacked.h"

namespace opsmith {
namespace ops::gemm {
namespace {

/// With no k, so that it is not read.
Array emptied(const Array& matrix, int axis) {
  Dims shape = matrix.shape();
  shape[matrix.rank() - 2 + axis] = 0;
  return {matrix.place, ConstView(nullptr, matrix.dtype(), shape, matrix.strides())};
}

/// The operands have been checked.
void add_gemm(Planner& planner, const GemmOperands& operands, GemmOptions options) {
  const bool multiplies = options.alpha != 0.0;
  Array a = planner.input(multiplies ? operands.a : emptied({{}, operands.a}, 1));
  Array b = planner.input(multiplies ? operands.b : emptied({{}, operands.b}, 0));
  Array c = planner.input(options.beta == 0.0 ? ConstView() : operands.c);
  Array d = planner.output(operands.d);
  if (d.elements() == 0) return;
  if (a.size(a.rank() - 1) == 0) options.alpha = 1;

  // The engine writes rows, and has a fast path for a single one. Transposing changes no number.
  const int last = d.rank() - 1;
  const bool column_major = !d.contiguous(last) || (d.size(last) == 1 && d.size(last - 1) > 1);
  if (column_major && transposed(d).contiguous(last)) {
    a = transposed(std::exchange(b, transposed(a)));
    c = transposed(c);
    d = transposed(d);
    std::swap(options.conjugate_a, options.conjugate_b);
  }
  const PlannedOutput out(planner, d, last);

  std::vector<PlannedStep> steps;
  const auto times = [](StepKind kind, std::complex<double> factor) {
    return EpilogueStep{.kind = kind, .factor = {factor.real(), factor.imag()}};
  };
  if (options.alpha != 1.0) steps.push_back({times(StepKind::scale, options.alpha)});
  if (c.present()) {
    steps.push_back({times(StepKind::add_matrix, options.beta),
                     StepOperand::matrix(contiguous_input(planner, c, c.rank() - 1))});
  }
  steps.push_back({{StepKind::store}});
  add_unpacked_product(planner,
                       {a, b, last == 2 ? d.size(0) : 1, 0, d.size(last - 1), d.size(last),
                        options.conjugate_a, options.conjugate_b},
                       std::move(steps), StepOperand::matrix(out));
  out.commit(planner);
}

/// A thread's last few plans. Planning takes as long as a product of 24 x 24 matrices, and other
/// cores find a plan that they have run before in their caches.
class RecentPlans {
 public:
  Plan plan_for(const Context& context, const GemmOperands& operands, const GemmOptions& options) {
    for (const Entry& entry : entries_) {
      if (entry.threads == context.threads() && entry.isa == context.isa() &&
          same_layouts(entry.operands, operands) && entry.options == options)
        return entry.plan;
    }
    Planner planner(context, "gemm");
    add_gemm(planner, operands, options);
    Entry& oldest = entries_[added_++ % entries_.size()];
    oldest = {context.threads(), context.isa(), operands, options, planner.plan()};
    return oldest.plan;
  }

 private:
  struct Entry {
    int threads = -1;
    Isa isa{};
    GemmOperands operands;
    GemmOptions options;
    Plan plan;
  };

  static bool same_layouts(const GemmOperands& x, const GemmOperands& y) {
    const auto same = [](const auto& a, const auto& b) {
      return a.shape() == b.shape() && a.strides() == b.strides() && a.dtype() == b.dtype();
    };
    return same(x.a, y.a) && same(x.b, y.b) && same(x.c, y.c) && same(x.d, y.d);
  }

  std::array<Entry, 8> entries_;
  size_t added_ = 0;
};

void multiply_once(const Context& context, const GemmOperands& operands,
                   const GemmOptions& options) {
  const auto& [a, b, c, d] = operands;
  // BLAS leaves the output alone in this case, which keeps even the sign of a zero.
  if ((options.alpha == 0.0 || a.size(a.rank() - 1) == 0) && options.beta == 1.0 &&
      c.data() == d.data() && c.strides() == d.strides() && c.shape() == d.shape() &&
      c.dtype() == d.dtype())
    return;
  // It is on the heap because a shared library has little room for each thread's own variables.
  thread_local const auto recent = std::make_unique<RecentPlans>();
  run_in_scratch(context, recent->plan_for(context, operands, options).schedule(),
                 {a.data(), b.data(), c.data()}, {d.data()});
}

}  // namespace
}  // namespace ops::gemm

void gemm(const Context& context, ConstView a, ConstView b, ConstView c, View d,
          const GemmOptions& options) {
  ops::gemm::check_operands(Check("gemm"), {a, b, c, d}, options);
  ops::gemm::multiply_once(context, {a, b, c, d}, options);
}

Plan plan_gemm(const Context& context, ConstView a, ConstView b, ConstView c, View d,
               const GemmOptions& options) {
  Planner planner(context, "gemm");
  ops::gemm::check_operands(planner.check(), {a, b, c, d}, options);
  ops::gemm::add_gemm(planner, {a, b, c, d}, options);
  return planner.plan();
}

void gemm_batch(const Context& context, std::span<const GemmOperands> batch,
                const GemmOptions& options) {
  ops::gemm::check_batch(batch, options);
  std::vector<int64_t> costs;
  for (const auto& [a, b, c, d] : batch) {
    const int last = d.rank() - 1;
    costs.push_back(
        ops::gemm::cost_of({.kernel = &float_kernels(context.isa()).float32,
                            .rows = d.size(last - 1),
                            .columns = d.size(last) * size_of(ops::gemm::sums_of(a.dtype())) / 4,
                            .depth = a.size(a.rank() - 1),
                            .batch = last == 2 ? d.size(0) : 1}));
  }
  for_each_job(context, costs, [&](const Context& threads, int64_t i) {
    ops::gemm::multiply_once(threads, batch[i], options);
  });
}

}  // namespace opsmith
