#include "opsmith/jagged_attention.h"

#include <tuple>

#include "registry.h"

namespace opsmith::bindings {
namespace {

using ThreeGradients = std::tuple<Tensor, Tensor, Tensor>;

/// The arrays that all four operators take.
class JaggedCall {
 public:
  JaggedCall(std::string_view name, const Tensor& q, const Tensor& k, const Tensor& v,
             const Tensor& offsets)
      : check(name), arrays{view_of(q), view_of(k), view_of(v), view_of(offsets)} {
    check.that(q.dim() == 3 && v.dim() == 3,
               "q and v must be [tokens, heads, width], got shapes {} and {}", arrays.query.shape(),
               arrays.value.shape());
    check.kernel_float("q", arrays.query);
    check.kernel_float("k", arrays.key);
    check.kernel_float("v", arrays.value);
  }

  Tensor new_out() const {
    return new_tensor({arrays.query.size(0), arrays.query.size(1), arrays.value.size(2)},
                      arrays.query.dtype());
  }

  ThreeGradients gradients(FunctionRef<void(const JaggedGradients&)> fill) const {
    const auto like = [](const ConstView& view) { return new_tensor(view.shape(), view.dtype()); };
    const Tensor q = like(arrays.query), k = like(arrays.key), v = like(arrays.value);
    fill({mutable_view_of(q), mutable_view_of(k), mutable_view_of(v)});
    return {q, k, v};
  }

  JaggedAttentionOptions options(bool causal, std::optional<double> scale, double dropout_p,
                                 const OptionalTensor& seed) const {
    check.that(!(dropout_p > 0 && dropout_p <= 1) || seed, "dropout needs a seed");
    const int64_t bits = seed ? scalar_of<int64_t>(check, "seed", *seed) : 0;
    return {causal, scale, {dropout_p, static_cast<uint64_t>(bits)}};
  }

  const Check check;
  const JaggedSequences arrays;
};

std::tuple<Tensor, Tensor> attend_jagged(const Tensor& q, const Tensor& k, const Tensor& v,
                                         const Tensor& offsets, bool causal,
                                         std::optional<double> scale, double dropout_p,
                                         const OptionalTensor& seed) {
  const JaggedCall call("jagged_attention", q, k, v, offsets);
  const Tensor out = call.new_out();
  const Tensor log_totals = new_tensor({q.size(0), q.size(1)}, DType::float32);
  jagged_attention(torch_context(), call.arrays, mutable_view_of(out), mutable_view_of(log_totals),
                   call.options(causal, scale, dropout_p, seed));
  return {out, log_totals};
}

ThreeGradients jagged_gradients(const Tensor& gradient, const Tensor& out, const Tensor& log_totals,
                                const Tensor& q, const Tensor& k, const Tensor& v,
                                const Tensor& offsets, bool causal, std::optional<double> scale,
                                double dropout_p, const OptionalTensor& seed) {
  const JaggedCall call("jagged_attention_backward", q, k, v, offsets);
  return call.gradients([&](const JaggedGradients& gradients) {
    jagged_attention_backward(torch_context(), call.arrays, view_of(out), view_of(log_totals),
                              view_of(gradient), gradients,
                              call.options(causal, scale, dropout_p, seed));
  });
}

Tensor attend_hstu(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& offsets,
                   const OptionalTensor& num_targets, int64_t max_seq_len, double alpha,
                   bool causal, int64_t max_attn_len, int64_t contextual_seq_len,
                   int64_t min_full_attn_seq_len) {
  const JaggedCall call("hstu_attention", q, k, v, offsets);
  Tensor out = call.new_out();
  hstu_attention(torch_context(), call.arrays, mutable_view_of(out),
                 {max_seq_len, static_cast<float>(alpha), causal, view_of(num_targets),
                  max_attn_len, contextual_seq_len, min_full_attn_seq_len});
  return out;
}

ThreeGradients hstu_gradients(const Tensor& gradient, const Tensor& q, const Tensor& k,
                              const Tensor& v, const Tensor& offsets,
                              const OptionalTensor& num_targets, int64_t max_seq_len, double alpha,
                              bool causal, int64_t max_attn_len, int64_t contextual_seq_len,
                              int64_t min_full_attn_seq_len) {
  const JaggedCall call("hstu_attention_backward", q, k, v, offsets);
  return call.gradients([&](const JaggedGradients& gradients) {
    hstu_attention_backward(torch_context(), call.arrays, view_of(gradient), gradients,
                            {max_seq_len, static_cast<float>(alpha), causal, view_of(num_targets),
                             max_attn_len, contextual_seq_len, min_full_attn_seq_len});
  });
}

const Family jagged_attention_family{
    bind<attend_jagged>(
        "jagged_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, bool causal=False, "
        "float? scale=None, float dropout_p=0.0, Tensor? seed=None) -> (Tensor, Tensor)"),
    bind<jagged_gradients>(
        "jagged_attention_backward(Tensor gradient, Tensor out, Tensor log_totals, Tensor q, "
        "Tensor k, Tensor v, Tensor offsets, bool causal, float? scale, float dropout_p, "
        "Tensor? seed) -> (Tensor, Tensor, Tensor)"),
    bind<attend_hstu>(
        "hstu_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? num_targets, "
        "SymInt max_seq_len, float alpha, bool causal=True, SymInt max_attn_len=0, "
        "SymInt contextual_seq_len=0, SymInt min_full_attn_seq_len=0) -> Tensor"),
    bind<hstu_gradients>(
        "hstu_attention_backward(Tensor gradient, Tensor q, Tensor k, Tensor v, Tensor offsets, "
        "Tensor? num_targets, SymInt max_seq_len, float alpha, bool causal, SymInt max_attn_len, "
        "SymInt contextual_seq_len, SymInt min_full_attn_seq_len) -> (Tensor, Tensor, Tensor)"),
};

}  // namespace
}  // namespace opsmith::bindings
