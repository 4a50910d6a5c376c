#include "opsmith/gemm.h"

#include "bridge.h"
#include "placement.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

Tensor new_product(const auto& on, const Tensor& left, const ConstView& a, const ConstView& b,
                   const ConstView& c, std::optional<ScalarType> dtype) {
  const Check check("gemm");
  int64_t batch = 1;
  bool batched = false;
  for (const auto& [name, view] : {std::pair{"a", &a}, {"b", &b}, {"c", c.present() ? &c : &a}}) {
    check.that(view->rank() == 2 || view->rank() == 3,
               "{} must be a matrix or a batch of them, got shape {}", name, view->shape());
    batched |= view->rank() == 3;
    if (view->rank() == 3 && view->size(0) != 1) batch = view->size(0);
  }
  const int64_t m = a.size(a.rank() - 2);
  const int64_t n = b.size(b.rank() - 1);
  const Dims shape = batched ? Dims{batch, m, n} : Dims{m, n};
  if (!dtype && (a.dtype() == DType::int8 || a.dtype() == DType::int32)) dtype = ScalarType::Int;
  return dtype ? on.new_tensor(shape, *dtype) : on.new_tensor(shape, left);
}

template <class On>
Tensor product(const Tensor& a, const Tensor& b, const OptionalTensor& c, double alpha, double beta,
               std::optional<ScalarType> out_dtype, double alpha_imag, double beta_imag,
               bool conjugate_a, bool conjugate_b, bool int8x4) {
  const On on(Check("gemm"), a, b, c);
  const ConstView left = view_of(a), right = view_of(b), addend = view_of(c);
  Tensor out = new_product(on, a, left, right, addend, out_dtype);
  gemm(on.executor(), left, right, addend, mutable_view_of(out),
       {{alpha, alpha_imag}, {beta, beta_imag}, conjugate_a, conjugate_b, int8x4});
  return out;
}

template <class On>
Tensor plain_product(const Tensor& a, const Tensor& b) {
  return product<On>(a, b, std::nullopt, 1, 0, std::nullopt, 0, 0, false, false, false);
}

template <class On>
void product_into(const Tensor& out, const Tensor& a, const Tensor& b, const OptionalTensor& c,
                  double alpha, double beta, double alpha_imag, double beta_imag, bool conjugate_a,
                  bool conjugate_b, bool int8x4) {
  const On on(Check("gemm"), a, b, c, out);
  gemm(on.executor(), view_of(a), view_of(b), view_of(c), mutable_view_of(out),
       {{alpha, alpha_imag}, {beta, beta_imag}, conjugate_a, conjugate_b, int8x4});
}

template <class On>
Tensors products(const Tensors& a, const Tensors& b, const Tensors& c, double alpha, double beta,
                 std::optional<ScalarType> out_dtype, double alpha_imag, double beta_imag,
                 bool int8x4) {
  const Check check("gemm_batch");
  const On on(check, a, b, c);
  check.that(a.size() == b.size() && (c.empty() || c.size() == a.size()),
             "a, b and c have {}, {} and {} matrices", a.size(), b.size(), c.size());
  Tensors outs;
  std::vector<GemmOperands> batch;
  for (size_t i = 0; i < a.size(); ++i) {
    GemmOperands& operands = batch.emplace_back(
        GemmOperands{view_of(a[i]), view_of(b[i]), c.empty() ? ConstView() : view_of(c[i]), {}});
    operands.d = mutable_view_of(
        outs.emplace_back(new_product(on, a[i], operands.a, operands.b, operands.c, out_dtype)));
  }
  gemm_batch(on.executor(), batch,
             {.alpha = {alpha, alpha_imag}, .beta = {beta, beta_imag}, .int8x4 = int8x4});
  return outs;
}

const Family gemm_family{
    bind<product<OnCpu>, product<OnGpu>>(
        "gemm(Tensor a, Tensor b, Tensor? c=None, float alpha=1.0, float beta=0.0, "
        "ScalarType? out_dtype=None, float alpha_imag=0.0, float beta_imag=0.0, bool "
        "conjugate_a=False, bool conjugate_b=False, bool int8x4=False) -> Tensor"),
    bind<plain_product<OnCpu>, plain_product<OnGpu>>("gemm_plain(Tensor a, Tensor b) -> Tensor"),
    bind<product_into<OnCpu>, product_into<OnGpu>>(
        "gemm_into(Tensor(a!) out, Tensor a, Tensor b, Tensor? c=None, float "
        "alpha=1.0, float beta=0.0, float alpha_imag=0.0, float beta_imag=0.0, bool "
        "conjugate_a=False, bool conjugate_b=False, bool int8x4=False) -> ()",
        {"c"}),
    bind<products<OnCpu>, products<OnGpu>>(
        "gemm_batch(Tensor[] a, Tensor[] b, Tensor[] c, float alpha=1.0, float "
        "beta=0.0, ScalarType? out_dtype=None, float alpha_imag=0.0, float "
        "beta_imag=0.0, bool int8x4=False) -> Tensor[]"),
};

}  // namespace
}  // namespace opsmith::bindings
