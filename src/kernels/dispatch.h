#pragma once

#include "built_isas.h"
#include "opsmith/isa.h"

// Each family fills one table of function pointers per level, in its kernels.cpp.
// OPSMITH_DISPATCH(Table, name) declares those tables, and `name(isa)` to choose among them.

#define OPSMITH_DECLARE_TABLE(level, Table, name) \
  namespace level {                               \
  extern const Table name##_table;                \
  }

#define OPSMITH_CHOOSE_TABLE(level, name) \
  if (isa == Isa::level) return level::name##_table;

#define OPSMITH_DISPATCH(Table, name)                            \
  OPSMITH_FOR_EACH_BUILT_ISA(OPSMITH_DECLARE_TABLE, Table, name) \
  inline const Table& name(Isa isa) {                            \
    OPSMITH_FOR_EACH_BUILT_ISA(OPSMITH_CHOOSE_TABLE, name)       \
    return scalar::name##_table;                                 \
  }
