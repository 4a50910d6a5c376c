// Operators about the machine and the library itself.

#include <tuple>

#include "bridge.h"
#include "opsmith/memory.h"
#include "opsmith/probe.h"
#include "opsmith/version.h"

namespace opsmith::bindings {
namespace {

std::tuple<std::string, std::string, std::vector<std::string>> info() {
  std::vector<std::string> available;
  for (const Isa isa : available_isas()) available.emplace_back(name_of(isa));
  return {std::string(version), std::string(name_of(torch_context().isa())), available};
}

void use_huge_pages(const Tensor& tensor) {
  const ConstView view = view_of(tensor);
  // Only the placement of the memory changes, not its contents.
  if (view.contiguous()) move_to_huge_pages(const_cast<void*>(view.data()), view.bytes());
}

int64_t probe(const Tensor& table, const Tensor& ids) {
  return probe_rows(torch_context(), view_of(table), view_of(ids));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_info() -> (str, str, str[])");
  m.def("_use_huge_pages(Tensor tensor) -> ()");
  m.def("_probe_rows(Tensor table, Tensor ids) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_info", TORCH_BOX(&info));
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CPU, m) {
  m.impl("_use_huge_pages", TORCH_BOX(&use_huge_pages));
  m.impl("_probe_rows", TORCH_BOX(&probe));
}

}  // namespace opsmith::bindings
