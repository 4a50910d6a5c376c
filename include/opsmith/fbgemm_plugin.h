#pragma once

// Turns the FBGEMM plug-in on in a libtorch program that has no Python, such as a server of a
// scripted TorchRec model. docs/fbgemm.md has the details.
//
// Unlike the other headers, this one needs libtorch's, and no library of opsmith's at link time. It
// is compiled with your own libtorch because PyTorch's stable ABI does not show schemas, which must
// be compared before a kernel may serve an operator.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_empty_affine_quantized.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace opsmith {

/// While it exists, FBGEMM's operators for inference run opsmith's kernels on the CPU, in modules
/// that were loaded before it too. Have one at a time, and make and destroy it while no thread is
/// inside such an operator. Call the models under `c10::InferenceMode`.
class FbgemmPlugin {
 public:
  /// `library` is the path of libopsmith_torch.so, which then stays loaded. FBGEMM's own libraries
  /// must have been loaded already.
  explicit FbgemmPlugin(const std::string& library) {
    if (dlopen(library.c_str(), RTLD_NOW) == nullptr)
      throw std::runtime_error(std::string("FbgemmPlugin: ") + dlerror());
    const torch::jit::Stack loans = call("opsmith::_fbgemm_loans", {});
    const auto theirs = loans[0].to<Names>(), ours = loans[1].to<Names>();
    Names lent;
    for (size_t i = 0; i < theirs.size(); ++i) {
      if (!have_one_convention("fbgemm::" + theirs[i], "opsmith::" + ours[i])) continue;
      operators_.push_back(theirs[i]);
      lent.push_back(ours[i]);
    }
    if (operators_.empty())
      throw std::runtime_error(
          "FbgemmPlugin: load FBGEMM's libraries first; none of its operators is defined");
    host_.impl("_note_writes", [](at::TensorList tensors) {
      for (const at::Tensor& tensor : tensors) {
        if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
      }
    });
    host_.impl("_empty_int4", [](int64_t rows, int64_t columns) {
      return at::_empty_affine_quantized({rows, columns}, at::dtype(at::kQUInt4x2));
    });
    // PyTorch warns that kernels are being replaced, which is the purpose here.
    Silence silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    call("opsmith::_lend_cpu_kernels", {"fbgemm", operators_, lent});
  }
  FbgemmPlugin(const FbgemmPlugin&) = delete;
  FbgemmPlugin& operator=(const FbgemmPlugin&) = delete;
  ~FbgemmPlugin() { call("opsmith::_lend_cpu_kernels", {"fbgemm", Names(), Names()}); }

  /// The names of those that it has taken over. One whose schema is not the known one is not among
  /// them, and stays with FBGEMM.
  const std::vector<std::string>& operators() const { return operators_; }

  /// How often opsmith's kernels have run in this process.
  static int64_t calls() {
    int64_t total = 0;
    for (const int64_t count : call("opsmith::_call_counts", {})[1].toIntVector()) total += count;
    return total;
  }

 private:
  using Names = std::vector<std::string>;

  struct Silence : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  };

  static torch::jit::Stack call(const char* name, torch::jit::Stack stack) {
    c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
    return stack;
  }

  /// Marks of aliasing do not count, since releases add and drop them.
  static bool have_one_convention(const std::string& theirs, const std::string& ours) {
    const auto a = c10::Dispatcher::singleton().findSchema({theirs, ""});
    const auto b = c10::Dispatcher::singleton().findSchema({ours, ""});
    const auto alike = [](const std::vector<c10::Argument>& x,
                          const std::vector<c10::Argument>& y) {
      return std::equal(x.begin(), x.end(), y.begin(), y.end(), [](const auto& p, const auto& q) {
        return p.name() == q.name() && *p.real_type() == *q.real_type();
      });
    };
    return a && b && alike(a->schema().arguments(), b->schema().arguments()) &&
           alike(a->schema().returns(), b->schema().returns());
  }

  torch::Library host_{torch::Library::IMPL, "opsmith", c10::DispatchKey::CompositeExplicitAutograd,
                       __FILE__, __LINE__};
  Names operators_;
};

}  // namespace opsmith
