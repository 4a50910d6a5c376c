#include "registry.h"

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "bridge.h"

namespace opsmith::bindings {
namespace {

using Names = std::vector<std::string>;

std::map<std::string, Operator>& operators_by_name() {
  static std::map<std::string, Operator> operators;
  return operators;
}

Names cpu_only_operators() {
  Names names;
  for (const auto& [name, entry] : operators_by_name()) {
    if (entry.gpu_kernel == nullptr) names.push_back(name);
  }
  return names;
}

std::tuple<Names, Ints> call_counts() {
  Names names;
  Ints counts;
  for (const auto& [name, entry] : operators_by_name()) {
    names.push_back(name);
    counts.push_back(*entry.calls);
  }
  return {names, counts};
}

// Makes our kernels the CPU kernels of another library's operators, whose schemas must be the
// same, in place of any lent before. Unlike a Python registration, this adds nothing to a call.
void lend_cpu_kernels(const std::string& borrower, const Names& theirs, const Names& ours) {
  static std::optional<StableLibrary> loan;
  loan.reset();
  if (theirs.empty()) return;
  loan.emplace(StableLibrary::Kind::IMPL, borrower.c_str(), "CPU", __FILE__, __LINE__);
  for (size_t i = 0; i < theirs.size(); ++i) {
    loan->impl(theirs[i].c_str(), operators_by_name().at(ours.at(i)).kernel);
  }
}

}  // namespace

Family::Family(std::initializer_list<Operator> operators)
    : schemas_(StableLibrary::Kind::FRAGMENT, "opsmith", nullptr, __FILE__, __LINE__),
      kernels_(StableLibrary::Kind::IMPL, "opsmith", "CPU", __FILE__, __LINE__),
      gpu_kernels_(StableLibrary::Kind::IMPL, "opsmith", "CUDA", __FILE__, __LINE__) {
  for (const Operator& entry : operators) {
    const std::string_view schema = entry.schema;
    const std::string name(schema.substr(0, schema.find('(')));
    schemas_.def(entry.schema);
    kernels_.impl(name.c_str(), entry.kernel);
    if (entry.gpu_kernel != nullptr) gpu_kernels_.impl(name.c_str(), entry.gpu_kernel);
    operators_by_name().emplace(name, entry);
  }
}

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_call_counts() -> (str[], int[])");
  m.def("_cpu_only_operators() -> str[]");
  m.def("_lend_cpu_kernels(str borrower, str[] theirs, str[] ours) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_call_counts", TORCH_BOX(&call_counts));
  m.impl("_cpu_only_operators", TORCH_BOX(&cpu_only_operators));
  m.impl("_lend_cpu_kernels", TORCH_BOX(&lend_cpu_kernels));
}

}  // namespace opsmith::bindings
