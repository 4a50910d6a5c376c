// Serves a scripted TorchRec model from libtorch, first on FBGEMM's kernels and then on opsmith's.
//
//   serve_scripted MODEL REQUEST LIBOPSMITH_TORCH FBGEMM_LIBRARY...
//
// REQUEST is a tuple of the model's tensors, which torch.save wrote. docs/fbgemm.md says how to
// build this, and where the libraries are.

#include <opsmith/fbgemm_plugin.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <iterator>

namespace {

at::Tensor serve(const char* kernels, torch::jit::Module& model, const torch::jit::Stack& request) {
  const c10::InferenceMode inference;
  at::Tensor result;
  std::vector<double> times;
  for (int i = 0; i < 200; ++i) {
    const auto start = std::chrono::steady_clock::now();
    result = model.forward(request).toTensor();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  std::printf("%s: %.0f microseconds a request\n", kernels, 1e6 * times[times.size() / 2]);
  return result;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 5) throw std::runtime_error("give MODEL REQUEST LIBOPSMITH_TORCH FBGEMM_LIBRARY...");
  for (int i = 4; i < count; ++i) {
    if (dlopen(arguments[i], RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
  }
  torch::jit::Module model = torch::jit::load(arguments[1]);
  std::ifstream file(arguments[2], std::ios::binary);
  if (!file) throw std::runtime_error(std::string("cannot open ") + arguments[2]);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  const torch::jit::Stack request = torch::jit::pickle_load(bytes).toTupleRef().elements().vec();

  const at::Tensor stock = serve("FBGEMM", model, request);
  const opsmith::FbgemmPlugin plugin(arguments[3]);
  const at::Tensor ours = serve("opsmith", model, request);
  std::printf("%zu operators taken over, %s kernels run, largest difference %g\n",
              plugin.operators().size(), std::to_string(opsmith::FbgemmPlugin::calls()).c_str(),
              ours.sub(stock).abs().max().item<double>());
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
