#pragma once

#include "built_isas.h"
#include "opsmith/isa.h"

// Each source file under src/kernels fills one table of function pointers for each level.
// OPSMITH_DISPATCH(Table, name) declares those tables, and `name(isa)` to choose among them.
//
// A level that extends another builds only the files that cmake/Isas.cmake lists for it, and takes
// the other tables from the level below. The table of such a file is declared with
// OPSMITH_DISPATCH_FILE, whose last argument is the file's path, as in gemm_integers.

#define OPSMITH_DECLARE_TABLE(level, owner, Table, name) \
  namespace owner {                                      \
  extern const Table name##_table;                       \
  }

#define OPSMITH_CHOOSE_TABLE(level, owner, name) \
  if (isa == Isa::level) return owner::name##_table;

#define OPSMITH_DISPATCH_FILE(Table, name, file)                                         \
  OPSMITH_OWNERS_OF_##file(OPSMITH_DECLARE_TABLE, Table, name) inline const Table& name( \
      [[maybe_unused]] Isa isa) {                                                        \
    OPSMITH_OWNERS_OF_##file(OPSMITH_CHOOSE_TABLE, name) return scalar::name##_table;    \
  }
#define OPSMITH_DISPATCH(Table, name) OPSMITH_DISPATCH_FILE(Table, name, other_files)
