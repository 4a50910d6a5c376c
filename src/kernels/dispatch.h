#pragma once

#include "built_isas.h"
#include "opsmith/isa.h"

// Each family fills one table of function pointers per level, in its kernels.cpp.
// OPSMITH_DISPATCH(Table, name) declares those tables, and `name(isa)` to choose among them.
// A level that extends another has tables of its own only under OPSMITH_DISPATCH_EXTENDED, and, if
// it also converts numbers better, under OPSMITH_DISPATCH_DECODING.

#define OPSMITH_DECLARE_TABLE(level, base, decoding, Table, name) \
  namespace level {                                               \
  extern const Table name##_table;                                \
  }

#define OPSMITH_CHOOSE(level, owner, name) \
  if (isa == Isa::level) return owner::name##_table;
#define OPSMITH_CHOOSE_BASE(level, base, decoding, name) OPSMITH_CHOOSE(level, base, name)
#define OPSMITH_CHOOSE_DECODING(level, base, decoding, name) OPSMITH_CHOOSE(level, decoding, name)
#define OPSMITH_CHOOSE_LEVEL(level, base, decoding, name) OPSMITH_CHOOSE(level, level, name)

#define OPSMITH_DISPATCH_BY(choose, Table, name)                 \
  OPSMITH_FOR_EACH_BUILT_ISA(OPSMITH_DECLARE_TABLE, Table, name) \
  inline const Table& name([[maybe_unused]] Isa isa) {           \
    OPSMITH_FOR_EACH_BUILT_ISA(choose, name)                     \
    return scalar::name##_table;                                 \
  }
#define OPSMITH_DISPATCH(Table, name) OPSMITH_DISPATCH_BY(OPSMITH_CHOOSE_BASE, Table, name)
#define OPSMITH_DISPATCH_DECODING(Table, name) \
  OPSMITH_DISPATCH_BY(OPSMITH_CHOOSE_DECODING, Table, name)
#define OPSMITH_DISPATCH_EXTENDED(Table, name) \
  OPSMITH_DISPATCH_BY(OPSMITH_CHOOSE_LEVEL, Table, name)
