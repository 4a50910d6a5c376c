#include "language/model.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "formats/table.h"
#include "graph/constants.h"
#include "graph/file/program_file.h"
#include "graph/live_program.h"
#include "graph/rewrites/rewrites.h"
#include "language/decoder.h"
#include "ops/common/digest.h"

namespace opsmith {
namespace language {
namespace {

int64_t length_property(const Graph& graph, std::string_view name) {
  const auto found = graph.properties.find(name);
  if (found == graph.properties.end()) return INT32_MAX;
  Check("LanguageModel")
      .that(found->second.size() == 1 && below(found->second[0] - 1, INT32_MAX),
            "its {} must be one number from 1 to {}", name, INT32_MAX);
  return found->second[0];
}

void check_interface(const Graph& graph) {
  const Check check("LanguageModel");
  const auto inputs = graph.inputs();
  const auto is_index_vector = [&](Value input) {
    return graph.type(input).dtype == DType::int64 && graph.type(input).shape.size() == 1;
  };
  check.that(inputs.size() == 4 && std::ranges::all_of(inputs, is_index_vector) &&
                 graph.outputs().size() == 1 && graph.tables().empty() &&
                 graph.properties.contains("context_length"),
             "this program is not a language model");
  const ValueType& logits = graph.type(graph.outputs()[0].value);
  check.that(logits.dtype == DType::float32 && logits.shape.size() == 2 &&
                 logits.shape[0] == graph.type(inputs[3]).shape[0] &&
                 below(logits.shape[1].constant().value_or(0) - 1, INT32_MAX),
             "its output must be float32, with a row of a fixed length for each picked token");
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    check.that(graph.node(value).op != Op::cached_attention ||
                   graph.type(value).shape[0] == graph.type(inputs[0]).shape[0],
               "its attention must have a row for each token");
  }
  check_tokens_are_independent(graph);
}

std::shared_ptr<Ranks> unless_alone(std::shared_ptr<Ranks> ranks) {
  return ranks != nullptr && ranks->size() > 1 ? std::move(ranks) : nullptr;
}

Graph own_share(const Context& context, Graph whole, const std::shared_ptr<Ranks>& ranks) {
  return ranks ? graph::share_of(context, whole, ranks->rank(), ranks->size()) : std::move(whole);
}

}  // namespace

Description::Description(const Graph& graph)
    : vocabulary((check_interface(graph),
                  graph.type(graph.outputs()[0].value).shape[1].constant().value_or(0))),
      context_length(length_property(graph, "context_length")),
      rescales_beyond(length_property(graph, "rescales_beyond")),
      switches_beyond(length_property(graph, "switches_beyond")) {
  if (const auto found = graph.properties.find("stop_tokens"); found != graph.properties.end())
    stop_tokens = found->second;
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::constant && graph::matrix_of(*node.constant).format != NumberFormat::float32)
      all_float32 = false;
  }
  for (const auto& [value, layer] : cache_layers_of(graph, DType::float32))
    cache_layers.push_back(layer);
  Check("LanguageModel").that(!cache_layers.empty(), "it has no attention that reads the cache");
}

void Description::check_tokens(const Check& check, std::string_view name,
                               std::span<const int64_t> ids) const {
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    check.that(below(ids[i], vocabulary), "token {} of {} is {}, but the vocabulary has {}", i,
               name, ids[i], vocabulary);
  }
}

std::map<Value, ops::attention::CacheLayer> cache_layers_of(const Graph& graph, DType dtype) {
  std::map<Value, ops::attention::CacheLayer> layers;
  int64_t offset = 0;
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    const Node& node = graph.node(value);
    if (node.op != Op::cached_attention) continue;
    const auto size = [&](int input, int axis) {
      return graph.type(node.inputs[input]).shape[axis].constant().value_or(0);
    };
    const auto& layer = layers[value] = {dtype, size(1, 1), size(1, 2), size(2, 2), offset};
    offset += layer.heads * layer.head_bytes();
  }
  return layers;
}

DType Model::cache_type(const Check& check, std::optional<DType> wanted) const {
  const DType dtype = wanted.value_or(all_float32 ? DType::float32 : DType::float16);
  check.that(dtype == DType::float32 || dtype == DType::float16 || dtype == DType::int8,
             "the cache must be float32, float16 or int8, got {}", dtype);
  return dtype;
}

int64_t Model::block_bytes(DType dtype) const {
  int64_t bytes = 0;
  for (ops::attention::CacheLayer layer : cache_layers) {
    layer.dtype = dtype;
    bytes += layer.heads * layer.head_bytes();
  }
  return bytes;
}

void Model::check_ranks_agree(const Context& context, const Check& check,
                              std::span<const int64_t> words) const {
  if (!ranks) return;
  std::vector<int64_t> digests(ranks->size());
  digests[ranks->rank()] =
      static_cast<int64_t>(digest_of(context, words.data(), 8 * std::ssize(words)));
  ranks->all_reduce(context, digests);
  const auto other =
      std::ranges::find_if(digests, [&](int64_t each) { return each != digests[0]; });
  check.that(other == digests.end(),
             "all ranks must give the same tokens and options, but rank {} differs from rank 0",
             other - digests.begin());
}

}  // namespace language

LanguageModel::LanguageModel(std::shared_ptr<const language::Model> model)
    : model_(std::move(model)) {}

LanguageModel::LanguageModel(const Context& context, Graph graph, std::shared_ptr<Ranks> ranks) {
  std::vector<graph::Observed> none;
  graph = graph::rewritten(context, std::move(graph), {}, none);
  language::Description description(graph);
  ranks = language::unless_alone(std::move(ranks));
  const auto compiled = std::make_shared<graph::Compiled>(
      context, language::own_share(context, std::move(graph), ranks));
  model_ = std::make_shared<language::Model>(language::Model{
      std::move(description), Program(std::make_shared<graph::LiveProgram>(compiled, std::nullopt)),
      ranks});
}

LanguageModel LanguageModel::load(const Context& context, const std::string& path,
                                  std::shared_ptr<Ranks> ranks) {
  ranks = language::unless_alone(std::move(ranks));
  std::shared_ptr<language::Description> description;
  const auto saved = graph::read_program(context, File(Path(path)), {}, [&](Graph whole) {
    description = std::make_shared<language::Description>(whole);
    return language::own_share(context, std::move(whole), ranks);
  });
  return LanguageModel(std::make_shared<language::Model>(language::Model{
      *description, Program(std::make_shared<graph::LiveProgram>(saved.compiled, std::nullopt)),
      ranks}));
}

void LanguageModel::save(const Context& context, const std::string& path) const {
  Check("save").that(!model_->ranks,
                     "each rank holds only a share of this model. Load it in one process and save "
                     "that; any number of ranks can then open the file");
  model_->program.save(context, path);
}

int64_t LanguageModel::vocabulary_size() const { return model_->vocabulary; }
int64_t LanguageModel::context_length() const { return model_->context_length; }
std::span<const int64_t> LanguageModel::stop_tokens() const { return model_->stop_tokens; }
const Program& LanguageModel::program() const { return model_->program; }

void LanguageModel::logits(const Context& context, std::span<const int64_t> ids, View out,
                           std::optional<DType> cache_type) const {
  const Check check("logits");
  const int64_t count = std::ssize(ids), vocabulary = model_->vocabulary;
  model_->check_ranks_agree(context, check, ids);
  model_->check_tokens(check, "ids", ids);
  check.that(count <= model_->context_length,
             "there are {} ids, but the model's context is {} tokens", count,
             model_->context_length);
  check.output("out", out, DType::float32, {count, vocabulary});
  if (count == 0) return;
  std::vector<int32_t> blocks(divide_up(count, block_tokens));
  std::iota(blocks.begin(), blocks.end(), 0);
  language::Decoder decoder(model_, model_->cache_type(check, cache_type), std::ssize(blocks));
  const int64_t step = GeneratorOptions{}.step_tokens;
  for (int64_t first = 0; first < count; first += step) {
    const auto some = ids.subspan(first, std::min(step, count - first));
    const language::Piece piece{some, first, count, blocks.data(), std::ssize(some)};
    decoder.run(context, {&piece, 1}, out.as<float>() + first * vocabulary);
  }
}

}  // namespace opsmith
