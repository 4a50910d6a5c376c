#include "opsmith/attention.h"

#include "registry.h"

namespace opsmith::bindings {
namespace {

Tensor attend_to_sequences(const Tensor& query, const Tensor& key, const Tensor& value,
                           const OptionalTensor& mask, bool causal, std::optional<double> scale) {
  const Check check("attention");
  check.rank("query", view_of(query), 4);
  check.rank("value", view_of(value), 4);
  // A token's heads lie side by side, so merging them afterwards needs no copy.
  Tensor out = new_tensor({query.size(0), query.size(1), query.size(2), value.size(3)},
                          {0, 2, 1, 3}, query, {});
  attention(torch_context(), view_of(query), view_of(key), view_of(value), mutable_view_of(out),
            {view_of(mask), causal, scale});
  return out;
}

Tensor rotated(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved,
               std::optional<int64_t> columns) {
  const ConstView input = view_of(x);
  Tensor out = new_tensor(input.shape(), x);
  rotary_embedding(torch_context(), input, view_of(cos), view_of(sin), mutable_view_of(out),
                   {interleaved, columns});
  return out;
}

const Family attention_family{
    bind<attend_to_sequences>(
        "attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, "
        "bool causal=False, float? scale=None) -> Tensor"),
    bind<rotated>("rotary_embedding(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, "
                  "int? columns=None) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings
