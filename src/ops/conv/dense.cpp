// A convolution as a matrix product whose left rows are read through tables of addresses.
// A task multiplies one band by one piece: the columns that a group has in a panel of the weights.

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "ops/conv/bands.h"
#include "runtime/cpu.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith::ops::conv {
namespace {

// Enough to repay fetching and expanding the weights, whose sums still fit the second-level cache.
constexpr int64_t band_pixels = 256;
// Finished at a time, while their sums are in the first-level cache.
constexpr int64_t finished_pixels = 2 * most_tile_rows;

struct Piece {
  int64_t group;
  int64_t panel;
  int64_t column;
  int64_t columns;
};

std::vector<Piece> pieces_of(const Pass& pass) {
  const int64_t width = pass.weights.width;
  const int64_t per_group = pass.weights.n / pass.groups;
  std::vector<Piece> pieces;
  for (int64_t column = 0; column < pass.weights.n; column += pieces.back().columns) {
    pieces.push_back({column / per_group, column / width, column,
                      std::min(width - column % width, per_group - column % per_group)});
  }
  return pieces;
}

/// The segments that lie in `count` of the weights' k from `first` on.
struct Stretch {
  int64_t first;
  int64_t count;
  std::vector<RowSegment> segments{};
  std::vector<CodeSegment> codes{};  ///< For integers: where each comes from, in any panel.
  int64_t steps = 0;
};

std::vector<Stretch> stretches_of(const Pass& pass, const Bands& bands) {
  const int64_t per_step = 4 / bands.element_bytes();
  const int64_t length = stretch_steps * per_step;
  std::vector<Stretch> stretches;
  for (int64_t first = 0; first < pass.weights.k; first += length)
    stretches.push_back({first, std::min(length, pass.weights.depth - first)});
  const auto add = [&](int64_t left, int64_t k, int64_t count) {
    for (const int64_t end = k + count; k < end;
         k += count, left += count * bands.element_bytes()) {
      Stretch& stretch = stretches[k / length];
      count = std::min(end, stretch.first + length) - k;
      stretch.segments.push_back(
          {left, pass.integers() ? stretch.steps : k - stretch.first, divide_up(count, per_step)});
      if (pass.integers()) stretch.codes.push_back({nullptr, k, count, pass.weights.centre()});
      stretch.steps += stretch.segments.back().steps;
    }
  };
  const Axis& rows = pass.rows;
  const Axis& columns = pass.columns;
  const int64_t channels = pass.x.size(3) / pass.groups;
  // Taps that are neighbours in the image and in the filter are one segment.
  const int64_t joined =
      pass.groups == 1 && columns.dilation == 1 && columns.tap_step == 1 ? columns.taps : 1;
  for (int64_t r = 0; r < rows.taps; ++r) {
    for (int64_t c = 0; c < columns.taps; c += joined) {
      const int64_t tap = (rows.first_tap + r * rows.tap_step) * pass.filter_width +
                          columns.first_tap + c * columns.tap_step;
      add(r * bands.tap_row_bytes() + c * columns.dilation * bands.pixel_bytes(), tap * channels,
          joined * channels);
    }
  }
  // One stays, since a phase with no taps still has sums to finish.
  const Stretch first = stretches.front();
  std::erase_if(stretches, [](const Stretch& stretch) { return stretch.steps == 0; });
  if (stretches.empty()) stretches.push_back(first);
  return stretches;
}

bool groups_split_vectors(const Pass& pass, Isa isa) {
  return pass.groups > 1 && pass.weights.n / pass.groups % gemm_kernels(isa).lanes != 0;
}

Words words_for(const Pass& pass, Isa isa) {
  if (!pass.integers()) return Words::floats;
  const bool quads =
      gemm_kernels(isa).quads != simd::Quads::none && pass.weights.centre() == 128 &&
      !(indirect_kernels(isa).quads_need_whole_vectors && groups_split_vectors(pass, isa));
  return quads ? Words::quads : Words::halves;
}

/// Where there are few pieces, the threads get equal numbers of bands.
int64_t pixels_for(const Pass& pass, int workers) {
  const int64_t pixels = pass.x.size(0) * pass.rows.outputs * pass.columns.outputs;
  if (pass.weights.panels >= int64_t{4} * workers) return band_pixels;
  const int64_t each = divide_up(pixels, round_up(divide_up(pixels, band_pixels), workers));
  return round_up(each,
                  pass.rows.outputs == 1 ? most_tile_rows : std::min(each, pass.columns.outputs));
}

struct Plan {
  Plan(const Pass& given, Isa level, int workers)
      : pass(given),
        isa(level),
        words(words_for(pass, isa)),
        bands(pass, isa, words, true, pixels_for(pass, workers),
              std::max<int64_t>(cache_sizes().second / 2, 512 << 10)),
        pieces(pieces_of(pass)),
        stretches(stretches_of(pass, bands)) {}

  int64_t panel_bytes() const { return 4 * pass.weights.width; }
  int64_t padded_pixels() const { return round_up(bands.most_pixels() + most_tile_rows, 16); }
  /// With room for an extra step of halves, and for a piece's last vector to overhang.
  int64_t right_bytes() const {
    int64_t steps = 0;
    for (const Stretch& stretch : stretches)
      steps = std::max(steps, pass.integers() ? stretch.steps : stretch.count);
    return round_up((steps + 2) * panel_bytes(), cache_line);
  }

  const Pass& pass;
  Isa isa;
  Words words;
  Bands bands;
  std::vector<Piece> pieces;
  std::vector<Stretch> stretches;
};

/// A thread's memory, and what it holds from one task to the next.
class alignas(cache_line) Worker {
 public:
  static int64_t bytes(const Plan& plan) {
    return plan.right_bytes() + (plan.padded_pixels() + 16) * plan.panel_bytes() +
           8 * plan.padded_pixels() + round_up(plan.bands.staged_bytes(), cache_line);
  }
  Worker(const Plan& plan, Scratch& scratch)
      : plan_(plan),
        pass_(plan.pass),
        expanded_(scratch.take<uint32_t>(plan.right_bytes() / 4)),
        sums_(scratch.take<float>(plan.padded_pixels() * pass_.weights.width)),
        start_(scratch.take<uint32_t>(16 * pass_.weights.width)),
        pixels_(scratch.take<int64_t>(plan.padded_pixels())),
        staged_(scratch.take<std::byte>(round_up(plan.bands.staged_bytes(), cache_line))) {}

  void run(int64_t band, int64_t piece) {
    if (band != band_number_) open(band);
    for (const Stretch& stretch : plan_.stretches) multiply(plan_.pieces[piece], stretch);
  }

 private:
  void open(int64_t number) {
    const Band previous = std::exchange(band_, plan_.bands[number]);
    has_seen_weights_ = band_number_ >= 0;
    band_number_ = number;
    left_ = plan_.bands.open(band_, staged_);
    if (previous.image != band_.image) ready_ = nullptr;
    if (previous.rows == band_.rows && previous.columns == band_.columns) return;
    const int64_t down = pass_.rows.stride * plan_.bands.row_bytes();
    const int64_t across = pass_.columns.stride * plan_.bands.pixel_bytes();
    int64_t* next = pixels_;
    for (int64_t r = 0; r < band_.rows; ++r) {
      for (int64_t c = 0; c < band_.columns; ++c) *next++ = r * down + c * across;
    }
    // The last tile repeats a pixel to fill its rows.
    std::fill_n(next, most_tile_rows, next[-1]);
  }

  void prepare(int64_t panel, const Stretch& stretch) {
    if (ready_ == &stretch && ready_panel_ == panel) return;
    ready_ = &stretch;
    ready_panel_ = panel;
    right_ = expanded_;
    if (pass_.integers()) {
      std::fill_n(start_, 2 * pass_.weights.width, 0);
      for (size_t i = 0; i < stretch.codes.size(); ++i) {
        CodeSegment codes = stretch.codes[i];
        codes.panel = pass_.weights.words_of(panel);
        indirect_kernels(plan_.isa).expand_codes(
            plan_.words, codes, pass_.unsigned_zero(band_.image),
            expanded_ + stretch.segments[i].right * pass_.weights.width, start_);
      }
      return;
    }
    Tile tile{};
    tile.steps = stretch.count;
    pass_.weights.prepare(panel, stretch.first, tile, reinterpret_cast<std::byte*>(expanded_));
    if (groups_split_vectors(pass_, plan_.isa)) {
      std::memmove(expanded_, tile.right, stretch.count * plan_.panel_bytes());
      std::fill_n(expanded_ + stretch.count * pass_.weights.width, pass_.weights.width, 0);
    } else {
      right_ = reinterpret_cast<const uint32_t*>(tile.right);
    }
  }

  /// The packed weights that come after this stretch, which the microkernel fetches meanwhile.
  std::span<const std::byte> weights_after(int64_t panel, const Stretch& stretch) const {
    const bool last = &stretch == &plan_.stretches.back();
    const Stretch& next = last ? plan_.stretches.front() : (&stretch)[1];
    const int64_t bytes_per_k = pass_.weights.panel_code_bytes / pass_.weights.depth;
    const auto* codes = reinterpret_cast<const std::byte*>(
        pass_.weights.words_of((panel + last) % pass_.weights.panels));
    return {codes + next.first * bytes_per_k, static_cast<size_t>(next.count * bytes_per_k)};
  }

  /// Weights that stay in the cache leave the prefetcher to this piece's share of the next band.
  std::span<const std::byte> upcoming(const Piece& piece, const Stretch& stretch) const {
    if (!has_seen_weights_ || pass_.weights.bytes > cache_sizes().second / 4)
      return weights_after(piece.panel, stretch);
    const auto input = plan_.bands.input_of(band_number_ + 1);
    const int64_t parts = std::ssize(plan_.pieces) * std::ssize(plan_.stretches);
    const int64_t part = (&piece - plan_.pieces.data()) * std::ssize(plan_.stretches) +
                         (&stretch - plan_.stretches.data());
    return input.subspan(input.size() / parts * part, input.size() / parts);
  }

  void multiply(const Piece& piece, const Stretch& stretch) {
    prepare(piece.panel, stretch);
    const int64_t width = pass_.weights.width;
    const int64_t pixels = band_.rows * band_.columns;
    const auto ahead = upcoming(piece, stretch);
    IndirectTile tile{
        .left = left_ + piece.group * plan_.bands.pixel_bytes() / pass_.groups,
        .rows = pixels_,
        .segments = stretch.segments.data(),
        .segments_end = stretch.segments.data() + stretch.segments.size(),
        .right = right_ + piece.column % width,
        .start = start_ + piece.column % width,
        .sums = sums_,
        .overwrite = &stretch == &plan_.stretches.front(),
        .ahead = ahead.data(),
        .ahead_step = std::min(
            divide_up(std::ssize(ahead), divide_up(pixels, most_tile_rows) * stretch.steps + 1),
            cache_line)};
    const auto& by_rows = indirect_kernels(plan_.isa).multiply[static_cast<int>(plan_.words)];
    const int64_t vectors = divide_up(piece.columns, gemm_kernels(plan_.isa).lanes);
    const bool last = &stretch == &plan_.stretches.back();
    const int64_t together = finished_pixels * (width / piece.columns);
    const Epilogue epilogue = pass_.epilogue_at(band_.image, band_.row, band_.column);
    for (int64_t first = 0; first < pixels; first += together) {
      const int64_t count = std::min(together, pixels - first);
      float* const sums = tile.sums;
      for (int64_t left = count; left > 0; left -= most_tile_rows) {
        by_rows[(std::min<int64_t>(left, most_tile_rows) - 1) / 2][vectors - 1](tile);
        tile.rows += most_tile_rows;
        tile.sums += most_tile_rows * width;
        tile.ahead += stretch.steps * tile.ahead_step;
      }
      if (last) finish(epilogue, piece, sums, first, count);
      if (last && tile.overwrite) tile.sums = sums;
    }
  }

  void finish(const Epilogue& epilogue, const Piece& piece, float* sums, int64_t first,
              int64_t count) const {
    Rows rows{reinterpret_cast<std::byte*>(sums), count, piece.columns, plan_.panel_bytes(),
              epilogue.sums};
    const auto kernel = gemm_kernels(plan_.isa).finish;
    if (band_.rows == 1 || (pass_.rows.output_step == 1 && pass_.columns.output_step == 1 &&
                            band_.columns == pass_.out.size(2)))
      return kernel(epilogue, rows, first, piece.column);
    for (const int64_t end = first + count; first < end;
         first += rows.count, rows.data = rows.at(rows.count)) {
      const int64_t column = first % band_.columns;
      rows.count = std::min(end - first, band_.columns - column);
      kernel(pass_.epilogue_at(band_.image, band_.row + first / band_.columns, band_.column), rows,
             column, piece.column);
    }
  }

  const Plan& plan_;
  const Pass& pass_;
  uint32_t* expanded_;
  float* sums_;
  uint32_t* start_;
  int64_t* pixels_;
  std::byte* staged_;

  int64_t band_number_ = -1;
  bool has_seen_weights_ = false;
  Band band_{};
  const std::byte* left_ = nullptr;
  const Stretch* ready_ = nullptr;
  int64_t ready_panel_ = 0;
  const uint32_t* right_ = nullptr;
};

}  // namespace

void convolve_densely(const Context& context, const Pass& pass) {
  const int64_t steps =
      pass.rows.taps * pass.columns.taps * pass.x.size(3) / pass.groups / (pass.integers() ? 4 : 1);
  // Finishing a sum costs about as much as 16 steps.
  const int count = workers_for(
      context,
      gemm::cost_of({Arithmetic::float32, pass.x.size(0) * pass.rows.outputs * pass.columns.outputs,
                     pass.weights.n, steps + 16}));
  const Plan plan(pass, context.isa(), count);
  Scratch scratch(count * Worker::bytes(plan));
  std::vector<Worker> workers;
  workers.reserve(count);
  while (std::ssize(workers) < count) workers.emplace_back(plan, scratch);
  const int64_t pieces = std::ssize(plan.pieces);
  run_tasks(context, count, plan.bands.count() * pieces,
            [&](int64_t task, int worker) { workers[worker].run(task / pieces, task % pieces); });
}

}  // namespace opsmith::ops::conv
