#include "ops/conv/windows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"

namespace opsmith::ops::conv {
namespace {

// Reading a tap's weights once more costs about as much as multiplying them by this many pixels.
constexpr int64_t pixels_for_weights = 12;
constexpr size_t most_rectangles = 256;

/// Equally spaced pieces of memory, and where they go.
struct Pieces {
  const std::byte* from;
  int64_t from_step;
  std::byte* to;
  int64_t to_step;
  int64_t bytes;
  int64_t count;
};

/// The last move of a piece overlaps the one before it, so that nothing outside the piece is read.
template <int64_t size>
void copy_in_moves(Pieces pieces) {
  const int64_t last = pieces.bytes - size;
  for (; pieces.count > 0;
       --pieces.count, pieces.from += pieces.from_step, pieces.to += pieces.to_step) {
    std::memcpy(pieces.to, pieces.from, size);
    if (size == 16 && last > 16) {
      std::memcpy(pieces.to + 16, pieces.from + 16, size);
      if (last > 32) std::memcpy(pieces.to + last - 16, pieces.from + last - 16, size);
    }
    std::memcpy(pieces.to + last, pieces.from + last, size);
  }
}

void copy_pieces(const Pieces& pieces) {
  if (pieces.bytes > 64) {
    for (int64_t i = 0; i < pieces.count; ++i)
      std::memcpy(pieces.to + i * pieces.to_step, pieces.from + i * pieces.from_step, pieces.bytes);
  } else if (pieces.bytes >= 16) {
    copy_in_moves<16>(pieces);
  } else if (pieces.bytes >= 8) {
    copy_in_moves<8>(pieces);
  } else if (pieces.bytes >= 4) {
    copy_in_moves<4>(pieces);
  } else if (pieces.bytes >= 2) {
    copy_in_moves<2>(pieces);
  } else {
    copy_in_moves<1>(pieces);
  }
}

/// A rectangle of outputs, and where each of its taps lies in a left row.
struct Rectangle {
  Axis rows;
  Axis columns;
  std::vector<gemm::DepthRange> ranges{};
  std::vector<int64_t> places{};  ///< In elements, by tap row and then tap column.
  std::vector<Interval>
      inside{};  ///< For each tap column, the outputs for which it is in the image.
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
  for (int64_t c = 0; c < columns.taps; ++c) rectangle.inside.push_back(columns.outputs_inside(c));
}

class WindowSource final : public gemm::RowSource {
 public:
  WindowSource(const Array& x, const gemm::CodeMeaning& meaning, int64_t groups,
               std::vector<Rectangle> rectangles)
      : RowSource(x.dtype(), std::ranges::max_element(rectangles, {}, &Rectangle::width)->width),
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
    const auto target = [&](int64_t pixel, int64_t place) {
      return line.to + (pixel - line.pixels.first) * line.stride + place * size_;
    };
    const auto fill = [&](Interval pixels, int64_t place, int64_t bytes) {
      for (int64_t pixel = pixels.first; pixel < pixels.end; ++pixel)
        std::memset(target(pixel, place), line.zero, bytes);
    };
    if (rectangle.width * size_ > rows.taps * columns.taps * tap_bytes_)
      fill(line.pixels, 0, rectangle.width * size_);
    if (columns.taps == 0) return;

    // Where all of a row's taps are neighbours in both the image and the filter, they are one
    // piece.
    const bool joined =
        tap_bytes_ == pixel_bytes_ && columns.dilation == 1 && columns.tap_step == 1;
    const Interval whole =
        joined ? line.pixels.within(rectangle.inside.front()).within(rectangle.inside.back())
               : Interval{line.pixels.end, line.pixels.end};
    for (int64_t r = 0; r < rows.taps; ++r) {
      const int64_t* places = &rectangle.places[r * columns.taps];
      const int64_t row = line.top + r * rows.dilation;
      const bool row_inside = below(row, rows.inputs);
      const auto copy = [&](Interval pixels, int64_t tap, int64_t bytes) {
        if (pixels.empty()) return;
        if (!row_inside) return fill(pixels, places[tap], bytes);
        const int64_t column = columns.start(pixels.first) + tap * columns.dilation;
        copy_pieces({line.image + (row * columns.inputs + column) * pixel_bytes_,
                     columns.stride * pixel_bytes_, target(pixels.first, places[tap]), line.stride,
                     bytes, pixels.end - pixels.first});
      };
      copy(whole, 0, columns.taps * tap_bytes_);
      for (const Interval edge :
           {Interval{line.pixels.first, whole.first}, Interval{whole.end, line.pixels.end}}) {
        for (int64_t c = 0; c < columns.taps && !edge.empty(); ++c) {
          const Interval inside = edge.within(rectangle.inside[c]);
          fill({edge.first, inside.first}, places[c], tap_bytes_);
          copy(inside, c, tap_bytes_);
          fill({inside.end, edge.end}, places[c], tap_bytes_);
        }
      }
    }
  }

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

Windows windows_of(const Array& x, const gemm::CodeMeaning& meaning, const Dims& out,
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
  return {std::make_shared<WindowSource>(x, meaning, convolution.groups, std::move(rectangles)),
          std::move(parts)};
}

}  // namespace opsmith::ops::conv
