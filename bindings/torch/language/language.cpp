// Language models. Python hands over a graph as text, and is called back for each of its weights.

#include <torch/csrc/stable/c/shim.h>

#include <charconv>
#include <tuple>

#include "collective/communicators.h"
#include "graph/constants.h"
#include "graph/file/graph_text.h"
#include "graph/names.h"
#include "opsmith/language_model.h"

namespace opsmith::bindings {
namespace {

Handles<LanguageModel> language_models("a language model");
Handles<TokenGenerator> token_generators("a generator");

/// Calls the Python function that has this number. If that raises, Python keeps the exception, and
/// raises it in place of this error.
Tensor call_python(int64_t function, int64_t argument, const OptionalTensor& data = {}) {
  StableIValue stack[] = {box(function), box(argument), box(data)};
  const bool called =
      torch_call_dispatcher("opsmith::_call_python", "", stack, TORCH_ABI_VERSION) == 0;
  const OptionalTensor result = called ? unbox<OptionalTensor>(stack[0]) : std::nullopt;
  if (!result) Check("opsmith").fail("a call to Python failed");
  return *result;
}

/// Ranks on several hosts sum through torch.distributed, which only Python can reach.
class PythonRanks final : public Ranks {
 public:
  explicit PythonRanks(const Ints& numbers)
      : rank_(static_cast<int>(numbers.at(0))),
        size_(static_cast<int>(numbers.at(1))),
        function_(numbers.at(2)) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void all_reduce(const Context& /*context*/, View data) override {
    const ScalarType dtype = data.dtype() == DType::int64 ? ScalarType::Long : ScalarType::Float;
    call_python(function_, 0, tensor_over(data, dtype, nullptr));
  }

 private:
  int rank_, size_;
  int64_t function_;
};

/// `across` is empty, or has this rank, how many there are, and the function that sums.
std::shared_ptr<Ranks> ranks_from(const OptionalTensor& communicator, const Ints& across) {
  if (!across.empty()) return std::make_shared<PythonRanks>(across);
  return communicator ? ranks_of(communicators[*communicator]) : nullptr;
}

/// The graph names each array by its position. Those of matrices are only described, by an
/// entry of `dtypes` and two of `shapes`, and `read` gives any array.
Tensor make_language_model(const std::string& text, const std::vector<std::string>& dtypes,
                           const Ints& shapes, int64_t read, const OptionalTensor& communicator,
                           const Ints& across) {
  Graph graph = graph::graph_from_text(text, [&](const std::string& name, bool may_wait) {
    size_t position = dtypes.size();
    std::from_chars(name.data(), name.data() + name.size(), position);
    const auto load = [=](const Context&) {
      const auto tensor =
          std::make_shared<Tensor>(call_python(read, static_cast<int64_t>(position)));
      return Constant{.array = view_of(*tensor), .owner = tensor};
    };
    if (!may_wait) return load(torch_context());
    const ConstView layout(nullptr, graph::parse_name<DType>(dtypes.at(position)),
                           {shapes.at(2 * position), shapes.at(2 * position + 1)});
    return graph::deferred({layout}, load);
  });
  return language_models.add({torch_context(), std::move(graph), ranks_from(communicator, across)});
}

Tensor load_language_model(const std::string& path, const OptionalTensor& communicator,
                           const Ints& across) {
  return language_models.add(
      LanguageModel::load(torch_context(), path, ranks_from(communicator, across)));
}

void save_language_model(const Tensor& model, const std::string& path) {
  language_models[model]->save(torch_context(), path);
}

/// Its vocabulary's size, its context length, its stop tokens and its notes.
std::tuple<int64_t, int64_t, Ints, std::string> language_model_facts(const Tensor& handle) {
  const auto model = language_models[handle];
  return {model->vocabulary_size(), model->context_length(),
          Ints(model->stop_tokens().begin(), model->stop_tokens().end()),
          model->program().graph().notes};
}

std::string describe_language_model(const Tensor& model) {
  return language_models[model]->program().describe();
}

std::optional<DType> cache_type_named(const std::string& name) {
  return choose<std::optional<DType>>(Check("LanguageModel"), "cache", name,
                                      {{"auto", std::nullopt},
                                       {"float32", DType::float32},
                                       {"float16", DType::float16},
                                       {"int8", DType::int8}});
}

Tensor language_logits(const Tensor& handle, const Ints& ids, const std::string& cache) {
  const auto model = language_models[handle];
  // Too many ids are refused by the core, and must not be given memory first.
  const int64_t rows = std::ssize(ids) <= model->context_length() ? std::ssize(ids) : 0;
  Tensor out = new_tensor({rows, model->vocabulary_size()}, DType::float32);
  model->logits(torch_context(), ids, mutable_view_of(out), cache_type_named(cache));
  return out;
}

Tensor new_token_generator(const Tensor& model, int64_t cache_bytes, const std::string& cache,
                           int64_t step_tokens) {
  return token_generators.add(
      TokenGenerator(*language_models[model], {cache_bytes, cache_type_named(cache), step_tokens}));
}

int64_t add_request(const Tensor& generator, const Ints& prompt,
                    std::optional<int64_t> max_new_tokens, double repetition_penalty,
                    double temperature, int64_t top_k, double top_p, double min_p, int64_t seed,
                    const std::optional<Ints>& stop_tokens, int64_t samples, int64_t beams,
                    double length_penalty) {
  const Sampling sampling{static_cast<float>(repetition_penalty),
                          static_cast<float>(temperature),
                          top_k,
                          static_cast<float>(top_p),
                          static_cast<float>(min_p),
                          static_cast<uint64_t>(seed)};
  return token_generators[generator]->add(
      torch_context(), {prompt, max_new_tokens, sampling, stop_tokens, samples, beams,
                        static_cast<float>(length_penalty)});
}

void cancel_request(const Tensor& generator, int64_t request, std::optional<int64_t> sample) {
  token_generators[generator]->cancel(request, sample);
}

/// The four fields of each token.
Ints step_generator(const Tensor& generator) {
  Ints fields;
  for (const auto& [request, sample, id, finish] :
       token_generators[generator]->step(torch_context()))
    fields.insert(fields.end(), {request, sample, id, static_cast<int64_t>(finish)});
  return fields;
}

Ints generator_statistics(const Tensor& generator) {
  const auto [cache, computed, reused, preemptions] = token_generators[generator]->statistics();
  return {cache, computed, reused, preemptions};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def(
      "_make_language_model(str graph, str[] dtypes, int[] shapes, int read, Tensor? communicator, "
      "int[] across) -> Tensor");
  m.def("_load_language_model(str path, Tensor? communicator, int[] across) -> Tensor");
  m.def("_save_language_model(Tensor model, str path) -> ()");
  m.def("_language_model_facts(Tensor model) -> (int, int, int[], str)");
  m.def("_describe_language_model(Tensor model) -> str");
  m.def("_language_logits(Tensor model, int[] ids, str cache) -> Tensor");
  m.def(
      "_new_token_generator(Tensor model, int cache_bytes, str cache, int step_tokens) -> Tensor");
  m.def(
      "_add_request(Tensor generator, int[] prompt, int? max_new_tokens, float repetition_penalty, "
      "float temperature, int top_k, float top_p, float min_p, int seed, int[]? stop_tokens, "
      "int samples, int beams, float length_penalty) -> int");
  m.def("_cancel_request(Tensor generator, int request, int? sample) -> ()");
  m.def("_step_generator(Tensor generator) -> int[]");
  m.def("_generator_statistics(Tensor generator) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_make_language_model", TORCH_BOX(&make_language_model));
  m.impl("_load_language_model", TORCH_BOX(&load_language_model));
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CPU, m) {
  m.impl("_save_language_model", TORCH_BOX(&save_language_model));
  m.impl("_language_model_facts", TORCH_BOX(&language_model_facts));
  m.impl("_describe_language_model", TORCH_BOX(&describe_language_model));
  m.impl("_language_logits", TORCH_BOX(&language_logits));
  m.impl("_new_token_generator", TORCH_BOX(&new_token_generator));
  m.impl("_add_request", TORCH_BOX(&add_request));
  m.impl("_cancel_request", TORCH_BOX(&cancel_request));
  m.impl("_step_generator", TORCH_BOX(&step_generator));
  m.impl("_generator_statistics", TORCH_BOX(&generator_statistics));
}

}  // namespace opsmith::bindings
