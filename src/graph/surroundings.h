#pragma once

#include <map>

#include "ops/attention/cached_attention.h"
#include "opsmith/graph.h"
#include "opsmith/ranks.h"

namespace opsmith::graph {

/// What a language model's nodes read beside their inputs. It outlives the runner that is given it.
struct Surroundings {
  ops::attention::CacheBatch batch;
  std::map<Value, ops::attention::CacheLayer> cache_layers;  ///< For each cached attention.
  Ranks* ranks = nullptr;  ///< Null if one process has the whole model.
};

}  // namespace opsmith::graph
