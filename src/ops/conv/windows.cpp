#include "ops/conv/windows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "kernels/conv/kernels.h"

namespace opsmith::ops::conv {
namespace {

// Reading a tap's weights once more costs about as much as multiplying them by this many pixels.
constexpr int64_t pixels_for_weights = 12;
constexpr size_t most_rectangles = 256;

/// A rectangle of outputs, and where each of its taps lies in a left row.
struct Rectangle {
  Axis rows;
  Axis columns;
  std::vector<gemm::DepthRange> ranges{};
  std::vector<int64_t> places{};  ///< In elements, by tap row and then tap column.
  Interval inside{};              ///< The columns of outputs whose taps are all in the image.
  int64_t width = 0;

  int64_t pixels() const { return rows.outputs * columns.outputs; }
};

/// Packed weights can be entered only at multiples of 8, so a range may take in some k of other
/// taps. A left row is zero there.
void place_taps(Rectangle& rectangle, int64_t filter_width, int64_t channels, int64_t depth) {
  const auto& [rows, columns] = std::tie(rectangle.rows, rectangle.columns);
  rectangle.places.resize(rows.taps * columns.taps);
  const auto ascending = [](const Axis& axis, int64_t i) {
    return axis.tap_step > 0 ? i : axis.taps - 1 - i;
  };
  auto& ranges = rectangle.ranges;
  for (int64_t i = 0; i < std::ssize(rectangle.places); ++i) {
    const int64_t r = ascending(rows, i / columns.taps), c = ascending(columns, i % columns.taps);
    const int64_t k = (rows.tap_in_filter(r) * filter_width + columns.tap_in_filter(c)) * channels;
    if (ranges.empty() || k / 8 * 8 > ranges.back().first + ranges.back().count)
      ranges.push_back({k / 8 * 8, 0});
    gemm::DepthRange& range = ranges.back();
    rectangle.places[r * columns.taps + c] = rectangle.width - range.count + k - range.first;
    const int64_t count = std::min(round_up(k + channels, 8), depth) - range.first;
    rectangle.width += count - std::exchange(range.count, count);
  }
  if (columns.taps > 0)
    rectangle.inside = columns.outputs_inside(0).within(columns.outputs_inside(columns.taps - 1));
}

class WindowSource final : public gemm::RowSource {
 public:
  WindowSource(Isa isa, const Array& x, const gemm::CodeMeaning& meaning, int64_t groups,
               std::vector<Rectangle> rectangles)
      : RowSource(x.dtype(), std::ranges::max_element(rectangles, {}, &Rectangle::width)->width),
        kernels_(conv_kernels(isa)),
        x_(x.place),
        zero_point_(meaning.zero_point),
        zero_points_(meaning.zero_points.place),
        size_(size_of(x.dtype())),
        pixel_bytes_(x.size(3) * size_),
        tap_bytes_(pixel_bytes_ / groups),
        rectangles_(std::move(rectangles)) {}

  Block fetch(const Frame& frame, const gemm::LeftBlock& block, std::byte* buffer,
              int64_t stride) const override {
    const Rectangle& rectangle = rectangles_[block.part];
    const int64_t across = rectangle.columns.outputs;
    for (int64_t done = 0; done < block.rows;) {
      const int64_t line = (block.first_row + done) / across,
                    first = (block.first_row + done) % across;
      const int64_t count = std::min(across - first, block.rows - done);
      const int64_t image = line / rectangle.rows.outputs;
      const int64_t image_bytes = rectangle.rows.inputs * rectangle.columns.inputs * pixel_bytes_;
      gather_line(rectangle,
                  {.image = frame.at(x_ + (image * image_bytes + block.group * tap_bytes_)),
                   .top = rectangle.rows.start(line % rectangle.rows.outputs),
                   .pixels = {first, first + count},
                   .to = buffer + done * stride,
                   .stride = stride,
                   .zero = zero_points_ ? frame.at<int32_t>(zero_points_)[image] : zero_point_});
      done += count;
    }
    return {buffer, block.rows, rectangle.width, stride, size_, dtype};
  }

  Entry entry_of(int64_t part, int64_t row) const override {
    const int64_t pixels = rectangles_[part].pixels();
    return {row / pixels, pixels - row % pixels};
  }

 private:
  /// Neighbouring outputs in one row of an image.
  struct Line {
    const std::byte* image;
    int64_t top;  ///< The input row of their first taps.
    Interval pixels;
    std::byte* to;
    int64_t stride;
    int32_t zero;  ///< The byte that stands for zero.
  };

  void gather_line(const Rectangle& rectangle, const Line& line) const {
    const auto& [rows, columns] = std::tie(rectangle.rows, rectangle.columns);
    for (int64_t pixel = 0; rectangle.width * size_ > rows.taps * columns.taps * tap_bytes_ &&
                            pixel < line.pixels.end - line.pixels.first;
         ++pixel)
      std::memset(line.to + pixel * line.stride, line.zero, rectangle.width * size_);

    // A transposed filter's taps are not neighbours in a left row, so they go one at a time. Taps
    // that are neighbours in the image too go as one, wherever all of them are inside it.
    const int64_t together = columns.tap_step == 1 ? columns.taps : 1;
    const bool joined = together > 1 && tap_bytes_ == pixel_bytes_ && columns.dilation == 1;
    const Interval whole =
        joined ? line.pixels.within(rectangle.inside) : Interval{line.pixels.end, line.pixels.end};
    for (int64_t r = 0; r < rows.taps; ++r) {
      const int64_t row = line.top + r * rows.dilation;
      const bool inside = below(row, rows.inputs);
      const auto gather = [&](Interval pixels, int64_t tap, int64_t taps, int64_t bytes) {
        if (pixels.empty()) return;
        kernels_.gather_taps(
            {.inputs = line.image + (inside ? row * columns.inputs * pixel_bytes_ : 0),
             .columns = inside ? columns.inputs : 0,
             .pixel_bytes = pixel_bytes_,
             .first = columns.start(pixels.first) + tap * columns.dilation,
             .stride = columns.stride,
             .dilation = columns.dilation,
             .pixels = pixels.end - pixels.first,
             .taps = taps,
             .bytes = bytes,
             .zero = static_cast<uint8_t>(line.zero),
             .to = line.to + (pixels.first - line.pixels.first) * line.stride +
                   rectangle.places[r * columns.taps + tap] * size_,
             .to_stride = line.stride});
      };
      for (int64_t tap = 0; tap < columns.taps; tap += together) {
        gather({line.pixels.first, whole.first}, tap, together, tap_bytes_);
        gather(whole, tap, 1, together * tap_bytes_);
        gather({whole.end, line.pixels.end}, tap, together, tap_bytes_);
      }
    }
  }

  const ConvKernels& kernels_;
  Place x_;
  int32_t zero_point_;
  Place zero_points_;
  int64_t size_, pixel_bytes_, tap_bytes_;
  std::vector<Rectangle> rectangles_;
};

/// Adds the outputs of two axes: as one rectangle, or as several that leave out the taps outside
/// the image, if that saves much.
void add_rectangles(const Axis& rows, const Axis& columns, int64_t images,
                    std::vector<Rectangle>& rectangles) {
  const auto cost = [&](const Axis& down, const Axis& across) {
    return static_cast<double>(images * down.outputs * across.outputs + pixels_for_weights) *
           static_cast<double>(down.taps * across.taps);
  };
  const auto mostly_inside = [](const Axis& axis) {
    return axis.dilation == 1 && axis.taps <= axis.inputs;
  };
  if (!mostly_inside(rows) || !mostly_inside(columns)) {
    const std::vector<Axis> downs = split_by_taps_inside(rows),
                            acrosses = split_by_taps_inside(columns);
    std::vector<Rectangle> split;
    double total = 0;
    for (size_t i = 0; downs.size() * acrosses.size() <= most_rectangles && i < downs.size(); ++i) {
      for (const Axis& across : acrosses) {
        split.push_back({downs[i], across});
        total += cost(downs[i], across);
      }
    }
    if (!split.empty() && total < 0.85 * cost(rows, columns)) {
      rectangles.insert(rectangles.end(), split.begin(), split.end());
      return;
    }
  }
  rectangles.push_back({rows, columns});
}

}  // namespace

Windows windows_of(Isa isa, const Array& x, const gemm::CodeMeaning& meaning, const Dims& out,
                   const Convolution& convolution) {
  const Window& window = convolution.window;
  const int64_t images = x.size(0), channels = x.size(3) / convolution.groups;
  const int64_t depth = window.size[0] * window.size[1] * channels;
  const std::array<int64_t, 2> ones{1, 1};
  if (window.size == ones && window.stride == ones &&
      window.padding_before == std::array<int64_t, 2>{} && x.size(1) == out[1] &&
      x.size(2) == out[2] && convolution.groups == 1) {
    const int64_t pixels = out[1] * out[2];
    return {std::make_shared<gemm::MatrixSource>(
                Array(x.place, x.dtype(), {images * pixels, channels}), 0, pixels),
            {}};
  }

  std::vector<Rectangle> rectangles;
  const std::vector<Axis> column_phases = phases_of(convolution, 1, x.size(2), out[2]);
  for (const Axis& rows : phases_of(convolution, 0, x.size(1), out[1])) {
    for (const Axis& columns : column_phases) add_rectangles(rows, columns, images, rectangles);
  }
  std::vector<gemm::Part> parts;
  for (Rectangle& rectangle : rectangles) {
    place_taps(rectangle, window.size[1], channels, depth);
    const auto& [rows, columns] = std::tie(rectangle.rows, rectangle.columns);
    gemm::RowMap map;
    if (rectangles.size() > 1) {
      map = {.first = rows.first_output * out[2] + columns.first_output,
             .run = columns.outputs,
             .step = columns.output_step,
             .runs = rows.outputs,
             .run_step = rows.output_step * out[2],
             .image_step = out[1] * out[2]};
    }
    parts.push_back({images * rectangle.pixels(), rectangle.ranges, map});
  }
  if (rectangles.size() == 1 && rectangles[0].width == depth) parts.clear();
  return {
      std::make_shared<WindowSource>(isa, x, meaning, convolution.groups, std::move(rectangles)),
      std::move(parts)};
}

}  // namespace opsmith::ops::conv
