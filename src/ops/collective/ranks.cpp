#include "opsmith/ranks.h"

#include <utility>

namespace opsmith {
namespace {

class RanksOfHost final : public Ranks {
 public:
  explicit RanksOfHost(std::shared_ptr<Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  int rank() const override { return communicator_->rank(); }
  int size() const override { return communicator_->size(); }
  void all_reduce(const Context& context, View data) override {
    communicator_->all_reduce(context, data, data);
  }
  void linear_all_reduce(const Context& context, ConstView x, ConstView packed_weights, View out,
                         const LinearOptions& options) override {
    communicator_->linear_all_reduce(context, {x}, packed_weights, out, options);
  }

 private:
  std::shared_ptr<Communicator> communicator_;
};

}  // namespace

void Ranks::linear_all_reduce(const Context& context, ConstView x, ConstView packed_weights,
                              View out, const LinearOptions& options) {
  linear(context, {x}, packed_weights, out, options);
  all_reduce(context, out);
}

std::shared_ptr<Ranks> ranks_of(std::shared_ptr<Communicator> communicator) {
  return std::make_shared<RanksOfHost>(std::move(communicator));
}

}  // namespace opsmith
