#include "ops/gemm/kept_right.h"

#include <algorithm>
#include <utility>

namespace opsmith::ops::gemm {
namespace {

class KeptRight final : public Right {
 public:
  KeptRight(const Product& slab, std::shared_ptr<const Right> source, Place memory)
      : source_(std::move(source)),
        first_panel_(slab.first_column / slab.kernel->columns),
        panels_(divide_up(slab.columns, slab.kernel->columns)),
        steps_(steps_for(*slab.kernel, slab.depth)),
        stretch_steps_(slab.kernel->stretch_steps),
        step_bytes_(slab.kernel->columns * word_bytes(slab.kernel->words)),
        memory_(memory) {}

  void add_filling(Planner& planner) const {
    planner.add_ranges(panels_ * divide_up(steps_, stretch_steps_),
                       2 * stretch_steps_ * step_bytes_, 0,
                       [this](const Task& task, int64_t begin, int64_t end) {
                         for (int64_t number = begin; number < end; ++number)
                           fill(task.frame, number);
                       });
  }

  void prepare(const Frame& frame, const PanelStretch& stretch, Tiles& tiles,
               std::byte* /*buffer*/) const override {
    tiles.right = at(frame, stretch);
  }

  Region upcoming(const Frame& frame, const PanelStretch& stretch) const override {
    if (stretch.panel >= first_panel_ + panels_) return {};
    return {at(frame, stretch), 1, stretch.steps * step_bytes_, 0};
  }

 private:
  void fill(const Frame& frame, int64_t number) const {
    const int64_t first = number / panels_ * stretch_steps_;
    const PanelStretch stretch{0, first_panel_ + number % panels_, first,
                               std::min(stretch_steps_, steps_ - first)};
    Tiles tiles{};
    source_->prepare(frame, stretch, tiles, at(frame, stretch));
  }

  std::byte* at(const Frame& frame, const PanelStretch& stretch) const {
    return frame.at(memory_ +
                    ((stretch.panel - first_panel_) * steps_ + stretch.first_step) * step_bytes_);
  }

  std::shared_ptr<const Right> source_;
  int64_t first_panel_, panels_, steps_, stretch_steps_, step_bytes_;
  Place memory_;
};

}  // namespace

std::shared_ptr<const Right> keep_panels(Planner& planner, const Product& slab,
                                         std::shared_ptr<const Right> source, Place memory) {
  auto kept = std::make_shared<const KeptRight>(slab, std::move(source), memory);
  planner.keep(kept).add_filling(planner);
  return kept;
}

}  // namespace opsmith::ops::gemm
