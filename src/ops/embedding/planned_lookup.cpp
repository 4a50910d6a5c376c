#include "ops/embedding/planned_lookup.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/index_fault.h"
#include "base/loop_nest.h"
#include "ops/common/contiguous.h"
#include "ops/common/index_scan.h"
#include "ops/common/planned_copies.h"

namespace opsmith::ops::embedding {
namespace {

class RunChecks {
 public:
  RunChecks(Planner& planner, const BatchShape& shape, const EmbeddingBatch& batch, Pruning pruning)
      : check_(planner.check()),
        shape_(shape),
        given_ids_(planner.optional_input(batch.indices)),
        offsets_(contiguous_input(planner, planner.input(batch.offsets))),
        given_weights_(planner.optional_input(
            shape.pooling == Pooling::none ? ConstView() : batch.per_sample_weights)),
        ids_(room_for(planner, given_ids_)),
        sample_weights_(room_for(planner, given_weights_)),
        least_id_(pruning == Pruning::allowed ? no_row : 0) {}

  /// Adds the phases that copy strided ids and weights. They follow the check of the offsets, since
  /// a run's arrays may end at its last offset.
  void add_copies(Planner& planner) const {
    for (const auto& [from, to] :
         {std::pair(given_ids_, ids_), std::pair(given_weights_, sample_weights_)}) {
      if (from.contiguous()) continue;
      planner.add_ranges(from.size(0), 16, 0,
                         [this, from, to, serial = SerialContext(planner.isa())](
                             const Task& task, int64_t begin, int64_t end) {
                           end = std::min(end, id_count(task.frame));
                           if (begin >= end) return;
                           copy_elements(serial, sliced(task.frame.view(from), 0, begin, end),
                                         sliced(task.frame.view(to), 0, begin, end));
                         });
    }
  }

  BatchView batch(const Frame& frame) const {
    return {shape_, indices_of(frame, ids_), indices_of(frame, offsets_),
            frame.at<float>(sample_weights_.place)};
  }

  /// Entries [begin, end), and that each is no less than the one before.
  void check_offsets(const Frame& frame, int64_t begin, int64_t end) const {
    const IndexArray offsets = indices_of(frame, offsets_);
    if (begin == 0 && id_count(frame) > 0) {
      check_.has_address("indices", frame.view(given_ids_));
      check_.has_address("per_sample_weights", frame.view(given_weights_));
    }
    const int64_t room = ids_.size(0), before = std::max<int64_t>(begin - 1, 0);
    if (offsets[before] >= 0 && ascend(offsets, before, end - 1) && offsets[end - 1] <= room)
      return;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t least = i == 0 ? 0 : offsets[i - 1];
      check_.that(offsets[i] >= least && offsets[i] <= room,
                  "offsets[{}] is {}, but must be from {} to {}, the most ids that the plan is for",
                  i, offsets[i], least, room);
    }
  }

  void check_ids(const Piece& piece, const Bags& bags, const Frame& frame) const {
    const Segment& segment = *piece.segment;
    const int64_t rows = shape_.tables[segment.table].rows;
    const int64_t begin = bags.start(bags.first), end = bags.start(bags.last);
    if (rows == any_id || all_within(bags.ids, begin, end, least_id_, rows)) return;
    int64_t i = begin, bag = segment.first_bag;
    while (bags.ids[i] >= least_id_ && bags.ids[i] < rows) ++i;
    while (indices_of(frame, offsets_)[bag + 1] <= i) ++bag;
    check_.fail(pattern_of(IndexFault::id), bags.ids[i], i, segment.feature,
                segment.first_sample + bag - segment.first_bag, rows,
                TableLabel{shape_.tables, segment.table});
  }

 private:
  static Array room_for(Planner& planner, const Array& given) {
    return given.contiguous() ? given : planner.temporary(given.dtype(), given.shape());
  }
  int64_t id_count(const Frame& frame) const {
    return indices_of(frame, offsets_)[offsets_.size(0) - 1];
  }

  Check check_;
  const BatchShape& shape_;
  Array given_ids_, offsets_, given_weights_;
  Array ids_, sample_weights_;  ///< These two are contiguous.
  int64_t least_id_;
};

}  // namespace

const BatchShape& add_lookup(Planner& planner, PlannedLookup lookup, PieceLookup look_up) {
  const Check check = planner.check();
  check.that(lookup.options.bounds_check == BoundsCheck::fatal,
             "a plan repairs nothing, so bounds_check must be fatal");
  check.that(!lookup.options.global_decay,
             "a plan takes no global decay, which changes with each step");
  auto& names = planner.keep(std::make_shared<std::vector<std::string>>(lookup.tables.size()));
  for (size_t t = 0; t < names.size(); ++t)
    lookup.tables[t].name = names[t] = lookup.tables[t].name;
  const auto& shape = planner.keep(std::make_shared<const BatchShape>(
      check, std::move(lookup.tables), lookup.batch, lookup.options));
  shape.layout.check_output(check, lookup.out);
  const auto& checks =
      planner.keep(std::make_shared<const RunChecks>(planner, shape, lookup.batch, lookup.pruning));
  const Array out = planner.output(lookup.out);

  planner.add_ranges(lookup.batch.offsets.size(0), 8, 0,
                     [&checks](const Task& task, int64_t begin, int64_t end) {
                       checks.check_offsets(task.frame, begin, end);
                     });
  checks.add_copies(planner);
  // The ids of a run are not known yet, so they are taken as spread evenly over the segments.
  int64_t cost = 0;
  for (const Segment& segment : shape.layout.segments)
    cost += (lookup.batch.indices.size(0) / std::ssize(shape.layout.segments) + segment.bags) *
            shape.row_cost(segment);
  const BatchDivision division = shape.divide(planner.context(), cost);
  // Ids are checked in their own order, so that the first bad one is reported on any number of
  // threads.
  const Division scan = divide_streaming(planner.context(), lookup.batch.indices.size(0), 8);
  planner.add_phase(scan.workers, scan.tasks, 0, [&checks, scan](const Task& task) {
    const BatchView batch = checks.batch(task.frame);
    batch.for_each_piece({scan.workers, 1, scan.tasks}, task.number, [&](const Piece& piece) {
      checks.check_ids(piece, batch.bags(piece), task.frame);
    });
  });
  planner.add_phase(division.workers, division.tasks, lookup.scratch_bytes,
                    [&checks, division, out, look_up = std::move(look_up)](const Task& task) {
                      const BatchView batch = checks.batch(task.frame);
                      const View result = task.frame.view(out);
                      if (task.number == 0) batch.zero_unused_rows(result);
                      batch.for_each_piece(division, task.number, [&](const Piece& piece) {
                        look_up(task, piece, batch.bags(piece), batch.output_rows(piece, result));
                      });
                    });
  return shape;
}

}  // namespace opsmith::ops::embedding
