#include "ops/gemm/engine.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "ops/gemm/kept_right.h"
#include "runtime/cpu.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith::ops::gemm {
namespace {

// The packed left operand is made in slabs of rows of at most about this size.
constexpr int64_t slab_bytes = 32 << 20;
// About 50 microseconds. Smaller tasks write pieces of rows so short that threads get in each
// other's way.
constexpr int64_t least_task_cost = 1 << 20;
// Panels that are kept for several blocks of rows are made this many bytes at a time.
constexpr int64_t kept_bytes_wanted = 8 << 20;

int64_t word_bytes(const Product& product) {
  return product.arithmetic == Arithmetic::float64 ? 8 : 4;
}

/// How a product is cut up. None of this affects the result.
struct Blocking {
  Blocking(const Context& context, const GemmKernels& kernels, const Product& product)
      : word(word_bytes(product)),
        panel_columns(word == 8 ? kernels.double_panel_columns : kernels.panel_columns),
        panel_bytes(panel_columns * word),
        panels(divide_up(product.columns, panel_columns)),
        row_bytes(
            round_up(std::clamp<int64_t>(product.steps, 1, stretch_steps) * word, cache_line)),
        stretches(divide_up(product.steps, stretch_steps)),
        runs(product.run_steps == 0 ? 0 : divide_up(product.steps, product.run_steps)),
        workers(workers_for(context, cost_of(product))) {
    const int64_t cache = cache_sizes().second;
    const int64_t rows_in_slab =
        std::max<int64_t>(slab_bytes / (row_bytes * stretches + 8 * runs + 1), most_tile_rows);
    // Rows that fit in half of the second-level cache are one block, so panels are read once. More
    // go in smaller blocks, with room to prefetch: on Ice Lake those were a tenth faster.
    const int64_t fitting = std::min<int64_t>(cache / 2 / row_bytes, 256);
    const bool one_block = product.rows <= fitting;
    const int64_t room = one_block ? cache / 4 : cache * 3 / 16;
    block_rows =
        one_block ? product.rows : std::min(std::max<int64_t>(room / row_bytes, 128), fitting);
    block_rows =
        divide_up(product.rows, divide_up(product.rows, std::min(block_rows, rows_in_slab)));
    block_panels =
        std::clamp<int64_t>(room / (block_rows * panel_bytes), 1, product.rows == 1 ? 64 : 16);

    // Narrower blocks cost little, whereas each further block of rows prepares the panels again.
    const int64_t tasks_each =
        std::clamp<int64_t>(cost_of(product) / workers / least_task_cost, 1, 8);
    const int64_t wanted = workers == 1 ? 1 : tasks_each * workers;
    const int64_t row_blocks = divide_up(product.rows, block_rows);
    block_panels = std::clamp<int64_t>(divide_up(panels * row_blocks, wanted), 1, block_panels);
    block_panels = divide_up(panels, divide_up(panels, block_panels));
    if (const int64_t parts = divide_up(workers, panels); parts > row_blocks) {
      block_rows = std::max<int64_t>(divide_up(product.rows, parts),
                                     std::min<int64_t>(product.rows, most_tile_rows));
    }
    slab_rows =
        std::min(std::max(rows_in_slab / block_rows, int64_t{1}) * block_rows, product.rows);
    // A line more, so that a panel's sums do not all fall into a few sets of the cache.
    sums_stride = round_up(block_panels * panel_bytes, cache_line) + cache_line;
    buffer_bytes =
        round_up(2 * std::min(stretch_steps, product.steps + 8) * panel_bytes, cache_line);
  }

  int64_t task_bytes() const { return buffer_bytes + block_rows * sums_stride; }

  int64_t word, panel_columns, panel_bytes, panels, row_bytes, stretches, runs;
  int workers;
  int64_t block_rows, block_panels, slab_rows, sums_stride, buffer_bytes;
};

struct Task {
  const GemmKernels& kernels;
  const Product& product;
  const Blocking& blocking;
  const Right& right;
  LeftRows left;
  int64_t rows;
  int64_t first_panel;
  int64_t last_panel;
  std::byte* buffer;
  std::byte* sums;
  int64_t sums_stride;

  Tile tile_at(int64_t panel, int64_t first_step, int64_t steps) const {
    Tile tile{};
    tile.left = left.data + first_step / stretch_steps * left.stretch_stride;
    tile.left_stride = left.row_stride;
    tile.steps = steps;
    tile.sums = sums + (panel - first_panel) * blocking.panel_bytes;
    tile.sums_stride = sums_stride;
    tile.overwrite = first_step == 0;
    if (product.run_steps > 0) {
      tile.run_steps = product.run_steps;
      tile.starts = left.starts + first_step / product.run_steps * left.starts_stride;
      tile.starts_stride = left.starts_stride;
    }
    return tile;
  }

  int64_t steps_from(int64_t first_step) const {
    return std::min(stretch_steps, product.steps - first_step);
  }

  Region region_after(int64_t panel, int64_t first_step) const {
    if (++panel == last_panel) {
      first_step += stretch_steps;
      // After the last stretch comes, most likely, the next block of columns.
      first_step < product.steps ? panel = first_panel : first_step = 0;
    }
    return panel * blocking.panel_columns < product.columns
               ? right.upcoming(panel, first_step, steps_from(first_step))
               : Region{};
  }

  void multiply_panel(int64_t panel, int64_t first_step) const {
    Tile tile = tile_at(panel, first_step, steps_from(first_step));
    right.prepare(panel, first_step, tile, buffer);
    // The next panel arrives during this one's tiles. One run is fetched by the microkernel, at an
    // even pace, which is what lets a few rows keep both memory and arithmetic busy.
    const Region next = region_after(panel, first_step);
    const int64_t tiles = divide_up(rows, most_tile_rows);
    const int64_t pairs = std::max<int64_t>(tile.steps / 2, 1);
    tile.ahead = next.runs == 1 ? next.data : tile.right;
    tile.ahead_step = next.runs == 1 ? std::min(divide_up(next.run_bytes, tiles * pairs),
                                                round_up(blocking.panel_bytes, cache_line))
                                     : 0;
    const int64_t runs_per_tile = next.runs > 1 && tiles > 1 ? divide_up(next.runs, tiles) : 0;
    // The next stretch's left rows arrive during all of this stretch's panels.
    const int64_t panels = last_panel - first_panel;
    const int64_t left_bytes = rows * blocking.row_bytes;
    tile.left_ahead = tile.left;
    if (left.row_stride == blocking.row_bytes && first_step + stretch_steps < product.steps) {
      tile.left_ahead += left.stretch_stride + left_bytes * (panel - first_panel) / panels;
      tile.left_ahead_step =
          std::min(divide_up(2 * left_bytes, panels * tiles * pairs), cache_line);
    }
    // Heights differ by at most one, since a low tile cannot hide the latency of its sums.
    const int64_t low = rows / tiles;
    const int64_t taller = rows % tiles;
    for (int64_t t = 0, run = 0; t < tiles; ++t) {
      for (const int64_t end = std::min(run + runs_per_tile, next.runs); run < end; ++run) {
        prefetch(next.data + run * next.stride, next.run_bytes);
      }
      const int64_t height = low + (t < taller);
      kernels.multiply[static_cast<int>(product.arithmetic)][height - 1](tile);
      tile.left += height * tile.left_stride;
      tile.sums += height * tile.sums_stride;
      tile.ahead += pairs * tile.ahead_step;
      tile.left_ahead += pairs / 2 * tile.left_ahead_step;
      if (tile.starts != nullptr) tile.starts += height;
    }
  }

  void run() const {
    if (product.run_steps > 0 || product.rows == 1 || product.steps == 0)
      std::memset(sums, 0, rows * sums_stride);
    if (product.steps > 0 &&
        right.multiply_few({product.rows, rows, first_panel, last_panel,
                            tile_at(first_panel, 0, product.steps), left.stretch_stride}))
      return;
    for (int64_t first_step = 0; first_step < product.steps; first_step += stretch_steps) {
      for (int64_t panel = first_panel; panel < last_panel; ++panel)
        multiply_panel(panel, first_step);
    }
  }
};

// Rows that lie far apart, and above all a power of two apart, would evict each other.
std::optional<LeftRows> left_in_place(const Left& left, const Blocking& blocking) {
  const auto rows = left.as_is();
  if (!rows || rows->stride < 0) return std::nullopt;
  const bool compact = rows->count * rows->stride <= cache_sizes().second / 2;
  if (!compact && blocking.panels > 2) return std::nullopt;
  return LeftRows{rows->data, rows->stride, stretch_steps * blocking.word};
}

// A shallow product with nothing to finish is summed straight into the output.
bool sums_in_output(const Product& product, const Blocking& blocking, const Epilogue& e) {
  return product.run_steps == 0 && product.rows > 1 && blocking.stretches >= 1 &&
         blocking.stretches <= 2 && product.columns % blocking.panel_columns == 0 &&
         e.out.dtype == e.sums && e.alpha[0] == 1 && e.alpha[1] == 0 && e.bias == nullptr &&
         e.inner_bias == nullptr && e.outer_row_scales == nullptr &&
         e.outer_column_scales == nullptr && e.addend.data == nullptr && e.min == Epilogue{}.min &&
         e.max == Epilogue{}.max;
}

/// How many panels at a time to prepare once for all blocks of rows, or zero if each block should.
int64_t panels_to_keep(const Product& product, const Blocking& blocking, const Right& right,
                       int64_t slab_rows) {
  const int64_t block_bytes = blocking.block_panels * blocking.panel_bytes * product.steps;
  if (!right.worth_keeping() || slab_rows <= std::max<int64_t>(2 * blocking.block_rows, 128) ||
      block_bytes == 0 || block_bytes > 4 * kept_bytes_wanted)
    return 0;
  return std::min(divide_up(kept_bytes_wanted, block_bytes) * blocking.block_panels,
                  blocking.panels);
}

void pack_slab(const Context& context, const Left& left, int64_t first_row, int64_t rows,
               int64_t row_bytes, const LeftRows& to) {
  // In groups of rows, for an operand that has to be transposed.
  constexpr int64_t group = 16;
  for_each_range(context, divide_up(rows, group), 2 * std::min(group, rows) * row_bytes,
                 [&](int64_t first, int64_t last) {
                   left.pack(first_row + first * group,
                             std::min(last * group, rows) - first * group,
                             to.from_row(first * group));
                 });
}

/// Computes a piece of the output, whose left rows are ready.
struct PieceWork {
  const GemmKernels& kernels;
  const Product& product;
  const Blocking& blocking;
  const Right& right;
  LeftRows left;
  std::byte* task_memory;
  bool direct;

  void run(const Context& context, const Pieces::Place& place, const Epilogue& epilogue) const {
    const int64_t block_columns = blocking.block_panels * blocking.panel_columns;
    const int64_t column_blocks = divide_up(place.columns, block_columns);
    run_tasks(context, blocking.workers, divide_up(place.rows, blocking.block_rows) * column_blocks,
              [&](int64_t number, int worker) {
                const int64_t row = number / column_blocks * blocking.block_rows;
                const int64_t column = place.column + number % column_blocks * block_columns;
                const int64_t end = std::min(column + block_columns, place.column + place.columns);
                std::byte* buffer = task_memory + worker * blocking.task_bytes();
                const Task task{kernels,
                                product,
                                blocking,
                                right,
                                left.from_row(row),
                                std::min(blocking.block_rows, place.rows - row),
                                column / blocking.panel_columns,
                                divide_up(end, blocking.panel_columns),
                                buffer,
                                direct ? epilogue.out.at(place.row + row) + column * blocking.word
                                       : buffer + blocking.buffer_bytes,
                                direct ? epilogue.out.stride : blocking.sums_stride};
                task.run();
                if (direct) return;
                kernels.finish(
                    epilogue,
                    {task.sums, task.rows, end - column, blocking.sums_stride, epilogue.sums},
                    place.row + row, column);
              });
  }
};

}  // namespace

int64_t cost_of(const Product& product) {
  // A core does about two multiply-adds in the time that it reads a byte.
  const double words =
      static_cast<double>(product.columns) * static_cast<double>(word_bytes(product)) / 4;
  const double cost =
      words * static_cast<double>(product.steps + 8) * (static_cast<double>(product.rows) / 2 + 2);
  return static_cast<int64_t>(std::min(cost, 0x1p40));
}

void multiply(const Context& context, const Product& product, const Left& left, const Right& right,
              const Epilogue& epilogue, Pieces* pieces) {
  Product piece = product;
  if (pieces != nullptr) {
    const Pieces::Size size = pieces->begin();
    piece.rows = std::min(size.rows, product.rows);
    piece.columns = std::min(size.columns, product.columns);
  }
  if (product.rows == 0 || product.columns == 0) return;
  const GemmKernels& kernels = gemm_kernels(context.isa());
  const Blocking blocking(context, kernels, piece);
  const auto in_place = left_in_place(left, blocking);
  const int64_t slab_rows = in_place || pieces != nullptr ? piece.rows : blocking.slab_rows;
  const int64_t left_bytes = in_place ? 0 : slab_rows * blocking.row_bytes * blocking.stretches;
  const int64_t start_count = slab_rows * blocking.runs;
  const int64_t kept_panels =
      pieces == nullptr ? panels_to_keep(product, blocking, right, slab_rows) : 0;
  if (kept_panels > 0) piece.columns = kept_panels * blocking.panel_columns;
  const int64_t kept_bytes = kept_panels * product.steps * blocking.panel_bytes;
  Scratch scratch(blocking.workers * blocking.task_bytes() + left_bytes + kept_bytes +
                  start_count * static_cast<int64_t>(sizeof(RunStart)));
  std::byte* task_memory = scratch.take<std::byte>(blocking.workers * blocking.task_bytes());
  const LeftRows packed{scratch.take<std::byte>(left_bytes), blocking.row_bytes,
                        slab_rows * blocking.row_bytes, scratch.take<RunStart>(start_count),
                        slab_rows};
  auto* kept_memory = scratch.take<std::byte>(kept_bytes);
  const bool direct = pieces == nullptr && sums_in_output(product, blocking, epilogue);

  for (int64_t row = 0; row < product.rows; row += slab_rows) {
    const int64_t rows = std::min(slab_rows, product.rows - row);
    if (!in_place && product.steps > 0)
      pack_slab(context, left, row, rows, product.steps * blocking.word, packed);
    const LeftRows ready = in_place ? in_place->from_row(row) : packed;
    for (int64_t column = 0; column < product.columns; column += piece.columns) {
      const Pieces::Place place{row, column, rows,
                                std::min(piece.columns, product.columns - column)};
      const auto compute = [&](const Right& panels, const Epilogue& finish) {
        PieceWork{kernels, product, blocking, panels, ready, task_memory, direct}.run(
            context, place, finish);
      };
      if (pieces != nullptr) {
        Epilogue moved = epilogue;
        moved.out = pieces->open(place);
        moved.out_row = row;
        moved.out_column = column;
        compute(right, moved);
        pieces->close(place);
      } else if (kept_panels > 0) {
        compute(KeptRight(context, right, column / blocking.panel_columns,
                          divide_up(place.columns, blocking.panel_columns), product.steps,
                          blocking.panel_bytes, kept_memory),
                epilogue);
      } else {
        compute(right, epilogue);
      }
    }
  }
}

}  // namespace opsmith::ops::gemm
