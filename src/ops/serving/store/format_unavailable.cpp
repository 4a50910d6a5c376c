// Takes the place of format.cpp in a build without the JSON library.

#include "base/check.h"
#include "ops/serving/store/format.h"

namespace opsmith::ops::serving {
namespace {

[[noreturn]] void refuse(std::string_view name) {
  Check(name).fail("this build has no file format, because OPSMITH_WITH_JSON was off");
}

}  // namespace

Contents read_contents(const File& file) { refuse(file.path().name()); }

Extras read_extras(const File& file) { refuse(file.path().name()); }

Layout lay_out(Contents& /*contents*/, const Extras& /*extras*/) { refuse("save_embeddings"); }

}  // namespace opsmith::ops::serving
