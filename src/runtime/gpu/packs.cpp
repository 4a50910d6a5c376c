#include "runtime/gpu/packs.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <set>
#include <sstream>
#include <vector>

#include "base/check.h"
#include "gpu_interface.h"
#include "opsmith/version.h"

namespace opsmith::gpu {
namespace {

namespace fs = std::filesystem;

constexpr int index_format = 1;

std::mutex folders_mutex;

std::vector<fs::path>& default_folders() {
  static std::vector<fs::path> folders = [] {
    Dl_info binary{};
    dladdr(&folders_mutex, &binary);
    std::error_code unknown;
    const fs::path path =
        fs::canonical(binary.dli_fname != nullptr ? binary.dli_fname : "", unknown);
    return unknown ? std::vector<fs::path>()
                   : std::vector{path.parent_path().parent_path() / "opsmith_packs"};
  }();
  return folders;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::vector<fs::path> searched_folders() {
  std::vector<fs::path> folders;
  std::istringstream list(variable("OPSMITH_PACK_PATH"));
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  const std::lock_guard lock(folders_mutex);
  return folders.empty() ? default_folders() : folders;
}

/// Returns what is wrong with the pack, if anything.
std::string read_index(const fs::path& folder, PackContents& contents) {
  std::ifstream index(folder / "index.txt");
  const auto field = [&](std::string_view name) {
    std::string key, value;
    return index >> key >> value && key == name ? value : "";
  };
  const std::string format = field("opsmith-pack");
  if (format.empty()) return "its index.txt is missing, or is not a pack's";
  if (format != to_text(index_format))
    return format_text("its index has format {}, and this release reads {}", format, index_format);
  const std::string release = field("version");
  const std::string interface = field("interface");
  const std::string architecture = field("architecture");
  if (architecture.empty()) return "its index.txt is damaged";
  if (release != version)
    return format_text("it is for opsmith {}, and this is {}", release, version);
  if (interface != gpu_interface) return "it was built from other sources than this library";
  if (architecture != contents.pack.architecture)
    return format_text("it holds code for {}", architecture);

  // Runtimes trust a code object's own offsets, so a truncated one could crash them.
  for (std::string family; !(family = field("family")).empty();) {
    std::string name;
    uintmax_t bytes = 0;
    if (!(index >> name >> bytes)) return "its index.txt is damaged";
    std::error_code absent;
    if (fs::file_size(folder / name, absent) != bytes)
      return format_text("{} is missing, or does not have {} bytes", name, bytes);
    contents.files[family] = folder / name;
  }
  return {};
}

std::vector<PackContents> packs_in(const std::vector<fs::path>& folders) {
  std::vector<PackContents> packs;
  for (const fs::path& folder : folders) {
    std::error_code absent;
    for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder, absent), {})) {
      if (!fs::is_directory(path, absent)) continue;
      PackContents& contents = packs.emplace_back(PackContents{{path.filename(), path, {}}, {}});
      contents.pack.problem = read_index(path, contents);
    }
  }
  return packs;
}

/// Whose code runs on a device, newest first. NVIDIA's also runs on later minor versions.
std::vector<std::string> architectures_for(std::string device) {
  std::vector<std::string> architectures{device};
  while (device.starts_with("sm_") && device.back() > '0') {
    --device.back();
    architectures.push_back(device);
  }
  return architectures;
}

std::vector<std::string> wanted_architectures(const std::string& detected) {
  const std::string forced = variable("OPSMITH_GPU_ARCH");
  const std::vector<std::string> possible = architectures_for(detected);
  if (forced.empty() && detected.empty())
    throw Error("the GPU runtime does not name the device's architecture: set OPSMITH_GPU_ARCH");
  if (forced.empty()) return possible;
  // Some HIP releases abort when they are given another architecture's code.
  if (!detected.empty() && std::ranges::count(possible, forced) == 0) {
    throw Error(format_text("OPSMITH_GPU_ARCH is '{}', whose code cannot run on this {} device",
                            forced, detected));
  }
  return {forced};
}

/// Names the oldest of the `wanted` packs that can be built, since it serves the most devices.
std::string advice_for(const std::vector<std::string>& wanted) {
  // CUDA 13 builds nothing before Turing's sm_75.
  const std::string name = std::ranges::count(wanted, "sm_75") > 0 ? "sm_75" : wanted.back();
  const bool is_nvidia = name.starts_with("sm_");
  const long capability = is_nvidia ? std::strtol(name.c_str() + 3, nullptr, 10) : 0;
  const bool before_gfx10 = name.starts_with("gfx") && !name.starts_with("gfx1");
  if (before_gfx10 || (is_nvidia && capability < 70))
    return "The kernels need NVIDIA's sm_70 or later, or AMD's gfx10 or later.";
  return format_text("Install opsmith-device-{} {}, which `make packs ARCHITECTURES={}` builds{}.",
                     name, version, name, is_nvidia && capability < 75 ? " with CUDA 12" : "");
}

}  // namespace

PackContents choose_pack(const std::string& detected) {
  const std::vector<std::string> wanted = wanted_architectures(detected);
  const std::vector<fs::path> folders = searched_folders();
  const std::vector<PackContents> packs = packs_in(folders);
  std::string refusals;
  for (const std::string& architecture : wanted) {
    for (const PackContents& contents : packs) {
      const Pack& pack = contents.pack;
      if (pack.architecture != architecture) continue;
      if (pack.problem.empty()) return contents;
      refusals += format_text(" {} cannot be used: {}.", pack.folder, pack.problem);
    }
  }
  std::string places;
  for (const fs::path& folder : folders) places += (places.empty() ? "" : ", ") + folder.string();
  if (!variable("OPSMITH_PACK_PATH").empty())
    refusals += " OPSMITH_PACK_PATH replaces the installed packs with the folders inside these.";
  throw Error(format_text("there is no GPU pack for {} in [{}].{} {}", wanted.front(), places,
                          refusals, advice_for(wanted)));
}

std::vector<Pack> find_packs() {
  std::vector<Pack> packs;
  for (const PackContents& contents : packs_in(searched_folders())) packs.push_back(contents.pack);
  return packs;
}

void add_pack_folder(const std::string& folder) {
  const fs::path path = fs::weakly_canonical(fs::absolute(folder));
  const std::lock_guard lock(folders_mutex);
  if (std::ranges::count(default_folders(), path) == 0) default_folders().push_back(path);
}

}  // namespace opsmith::gpu
