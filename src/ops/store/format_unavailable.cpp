// Takes the place of format.cpp in a build without the JSON library.

#include "base/check.h"
#include "ops/store/format.h"

namespace opsmith::store {
namespace {

[[noreturn]] void refuse(const std::string& path) {
  Check(path).fail("this build has no file format, because OPSMITH_WITH_JSON was off");
}

}  // namespace

Contents read_contents(const File& file) { refuse(file.path()); }

File write_contents(const std::string& path, Contents& /*contents*/,
                    FunctionRef<void(const Chunk&, std::byte*)> /*fill*/) {
  refuse(path);
}

}  // namespace opsmith::store
