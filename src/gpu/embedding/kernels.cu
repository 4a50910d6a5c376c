#include "gpu/dialect.h"

#include "gpu/embedding/lookup.h"
#include "gpu/embedding/sample_weights.h"
#include "gpu/embedding/sort.h"
#include "gpu/embedding/update.h"

namespace opsmith::gpu {

OPSMITH_KERNEL(check_offsets, CheckOffsets) { copy_and_check(arguments); }

OPSMITH_KERNEL(decay_weights, DecayWeights) { write_decayed_weights(arguments); }

#define OPSMITH_LOOKUPS(encoding)                     \
  OPSMITH_KERNEL(lookup_##encoding##_whole, Lookup) { \
    look_up<Encoding::encoding, true>(arguments);     \
  }                                                   \
  OPSMITH_KERNEL(lookup_##encoding##_any, Lookup) { look_up<Encoding::encoding, false>(arguments); }

OPSMITH_LOOKUPS(float32)
OPSMITH_LOOKUPS(float16)
OPSMITH_LOOKUPS(bfloat16)
OPSMITH_LOOKUPS(int8)
OPSMITH_LOOKUPS(int4)
OPSMITH_LOOKUPS(int2)
OPSMITH_LOOKUPS(fp8)

OPSMITH_KERNEL(sample_weights_gradient, SampleWeightsGradient) {
  const Group group{arguments.group_shift};
  group.for_each(0, arguments.batch.id_count, [&](int64_t i) {
    const float gradient = sample_weight_gradient(arguments, group, i);
    if (group.lane() == 0) arguments.out[i] = gradient;
  });
}

OPSMITH_KERNEL(list_occurrences, ListOccurrences) {
  for_each_by_thread(arguments.batch.id_count, [&](int64_t i) { list_occurrence(arguments, i); });
}

OPSMITH_KERNEL(count_digits, SortPass) { count_by_tile(arguments); }
OPSMITH_KERNEL(sum_counts, SortPass) { sum_over_tiles(arguments); }
OPSMITH_KERNEL(move_keys, SortPass) { move_by_digit(arguments); }

OPSMITH_KERNEL(sum_stretches, Update) {
  const Group group{arguments.group_shift};
  group.for_each(0, arguments.stretch_sums.count,
                 [&](int64_t stretch) { sum_stretch(arguments, group, stretch); });
}

OPSMITH_KERNEL(renumber_step, Update) { discount_refused_steps(arguments); }

#define OPSMITH_UPDATE_KERNEL(name, Rule) \
  OPSMITH_KERNEL(update_##name, Update) { update_rows<Rule>(arguments); }
OPSMITH_FOR_EACH_OPTIMIZER(OPSMITH_UPDATE_KERNEL)

OPSMITH_KERNEL(initialize, Initialize) {
  const Rows& weights = arguments.weights;
  const int64_t blocks = divide_up(weights.width, 4);
  for_each_by_thread(weights.count * blocks, [&](int64_t i) {
    const PhiloxBlock block(arguments.key, i / blocks, i % blocks);
    Packet<float, 4> values;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      values[c] =
          static_cast<float>(block.words[c] >> 8) * (arguments.range * 0x1p-24F) + arguments.low;
    }
    columns_of(weights, i / blocks, i % blocks * 4).store(values);
  });
}

}  // namespace opsmith::gpu
