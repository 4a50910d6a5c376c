#pragma once

#include "base/arithmetic.h"
#include "ops/gemm/engine.h"
#include "runtime/tasks.h"

namespace opsmith::ops::gemm {

/// Some panels of a right operand, prepared once for all the blocks of rows.
class KeptRight final : public Right {
 public:
  KeptRight(const Context& context, const Right& source, int64_t first_panel, int64_t panels,
            int64_t steps, int64_t step_bytes, std::byte* memory)
      : first_panel_(first_panel),
        panels_(panels),
        steps_(steps),
        step_bytes_(step_bytes),
        memory_(memory) {
    const auto copy = [&](int64_t number, int64_t end) {
      for (; number < end; ++number) {
        const int64_t panel = first_panel + number % panels;
        const int64_t first_step = number / panels * stretch_steps;
        Tile tile{};
        tile.steps = std::min(stretch_steps, steps - first_step);
        source.prepare(panel, first_step, tile, at(panel, first_step));
      }
    };
    for_each_range(context, panels * divide_up(steps, stretch_steps),
                   2 * stretch_steps * step_bytes, copy);
  }

  void prepare(int64_t panel, int64_t first_step, Tile& tile,
               std::byte* /*buffer*/) const override {
    tile.right = at(panel, first_step);
  }

  Region upcoming(int64_t panel, int64_t first_step, int64_t steps) const override {
    if (panel >= first_panel_ + panels_) return {};
    return {at(panel, first_step), 1, steps * step_bytes_, 0};
  }

 private:
  std::byte* at(int64_t panel, int64_t first_step) const {
    return memory_ + ((panel - first_panel_) * steps_ + first_step) * step_bytes_;
  }

  int64_t first_panel_;
  int64_t panels_;
  int64_t steps_;
  int64_t step_bytes_;
  std::byte* memory_;
};

}  // namespace opsmith::ops::gemm
