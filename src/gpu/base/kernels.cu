#include "gpu/dialect.h"

#include "gpu/base/arguments.h"
#include "gpu/packets.h"
#include "gpu/threads.h"

namespace opsmith::gpu {

// It is a variable of the code object, which starts as zeros, because nothing may be allocated or
// cleared while a stream captures a graph.
extern "C" {
OPSMITH_VARIABLE FaultRecords deferred_faults;
}

OPSMITH_KERNEL(store_words, StoreWords) {
  for_each_by_thread(arguments.count, [&](int64_t i) { arguments.to[i] = arguments.words[i]; });
}

OPSMITH_KERNEL(compact, Compact) {
  const StridedLayout& layout = arguments.layout;
  for_each_by_thread(layout.elements, [&](int64_t i) {
    copy_element(arguments.from + layout.offset(i), arguments.to + i * layout.element_bytes,
                 layout.element_bytes);
  });
}

}  // namespace opsmith::gpu
