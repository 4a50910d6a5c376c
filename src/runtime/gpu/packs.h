#pragma once

// Finding the pack for a device. docs/gpu.md describes a pack's files.

#include <map>
#include <string>

#include "opsmith/gpu.h"

namespace opsmith::gpu {

struct PackContents {
  Pack pack;
  std::map<std::string, std::string, std::less<>> files;  ///< The path of each family's.
};

/// The pack that `OPSMITH_GPU_ARCH` names, or else the newest that runs on the `detected`
/// architecture, which may be empty. If none can be used, the error says why and where it looked.
PackContents choose_pack(const std::string& detected);

}  // namespace opsmith::gpu
