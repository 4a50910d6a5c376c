#pragma once

// From the ids of a pruned table to its rows. -1 means pruned, and id -1 gives -1.
//
// Index arrays are int32 or int64, in any mix. `out` is contiguous, and like the ids in type and
// shape. Feature or table t owns entries [starts[t], starts[t + 1]) of a map, and one that owns
// none passes its ids through.

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

/// out[i] = remappings[starts[f] + ids[i]], for the feature f whose bags hold position i.
/// `offsets` is [F * B + 1]. Ids outside every bag pass through.
void pruned_array_lookup(const Context& context, ConstView ids, ConstView offsets,
                         ConstView remappings, ConstView starts, View out);

/// The same, with each id's table given in `tables`.
void pruned_array_lookup_from_row_idx(const Context& context, ConstView ids, ConstView tables,
                                      ConstView remappings, ConstView starts, View out);

/// Looks ids up in FBGEMM's hash tables: `slots` is [n, 2] of (id, row), with id -1 when empty.
/// The hash depends on the type of `ids`, so insert and look up with the same one.
void pruned_hashmap_lookup(const Context& context, ConstView ids, ConstView offsets,
                           ConstView slots, ConstView starts, View out);

/// Inserts each id whose entry in `rows` is not -1, in order, replacing an equal id.
/// If a table has no room, `slots` is left as it was.
void pruned_hashmap_insert(const Context& context, ConstView ids, ConstView rows, ConstView offsets,
                           View slots, ConstView starts);

/// For table t and each r in its part of `addresses`, writes r if r < sizes[t], and otherwise 0.
void init_address_lookup(const Context& context, ConstView starts, ConstView sizes, View addresses);

}  // namespace opsmith
