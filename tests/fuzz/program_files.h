#pragma once

// The loaders of programs and deltas, for libFuzzer and for a quick seeded run among the tests.

#include <cstdint>
#include <span>

#include "opsmith/graph.h"

namespace opsmith::fuzz {

/// It has every kind of node but a recommender's. Its inputs are images [batch, 4, side, 6] and ids
/// [batch, 3].
Graph graph_of_every_node();

/// Saves that graph or a recommender, damages the file as the bytes say, and then opens and runs
/// it. Returns whether it ran. It may be refused with opsmith::Error, and must do nothing else.
bool open_damaged_program(std::span<const uint8_t> bytes);

/// The same for a delta of the recommender. One that is refused must also have changed nothing.
bool apply_damaged_delta(std::span<const uint8_t> bytes);

}  // namespace opsmith::fuzz
