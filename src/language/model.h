#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/check.h"
#include "ops/attention/cached_attention.h"
#include "opsmith/language_model.h"

namespace opsmith::language {

/// What the generator needs to know of a whole graph, before ranks share it.
struct Description {
  /// Checks that the graph is a language model's.
  explicit Description(const Graph& graph);

  void check_tokens(const Check& check, std::string_view name, std::span<const int64_t> ids) const;

  int64_t vocabulary;
  int64_t context_length;
  std::vector<int64_t> stop_tokens;
  /// Some models turn their rotary angles differently in a longer sequence than these. Past the
  /// first length they do so for each new token, and past the second for the whole sequence at
  /// once.
  int64_t rescales_beyond, switches_beyond;
  bool all_float32 = true;
  std::vector<ops::attention::CacheLayer> cache_layers;
};

void check_tokens_are_independent(const Graph& graph);

/// The graph's cached attention nodes, by value, with their places in a block of that type.
std::map<Value, ops::attention::CacheLayer> cache_layers_of(const Graph& graph, DType dtype);

struct Model : Description {
  DType cache_type(const Check& check, std::optional<DType> wanted) const;
  /// Over all the ranks, as if none of them held a head that another does.
  int64_t block_bytes(DType dtype) const;
  /// Fails on every rank unless they all give the same words.
  void check_ranks_agree(const Context& context, const Check& check,
                         std::span<const int64_t> words) const;

  Program program;
  std::shared_ptr<Ranks> ranks;  ///< Null for one alone.
};

}  // namespace opsmith::language
