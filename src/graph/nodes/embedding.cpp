// Looking up a batch in a program's tables. Each id first becomes the address of its row, so one
// kernel serves tables that are in memory, mapped or on disk, keyed or not, and changed by deltas.

#include <algorithm>
#include <memory>

#include "graph/compiled.h"
#include "graph/nodes/nodes.h"
#include "graph/types.h"
#include "ops/common/index_scan.h"
#include "ops/common/planned_copies.h"
#include "ops/serving/live/live_tables.h"

namespace opsmith::graph {
namespace {

using ops::serving::IdRun;

/// A vector of which a run may have fewer elements than its plan has room for.
class LooseVector {
 public:
  LooseVector(Planner& planner, const ConstView& layout, int64_t room)
      : given_(planner.optional_input(layout)),
        own_(!layout.present() || layout.stride(0) == 1
                 ? given_
                 : planner.temporary(layout.dtype(), {room})) {}

  /// Closes any gaps between the run's elements.
  void gather(const Context& context, const Frame& frame, int64_t count) const {
    if (!given_.present() || given_.stride(0) == 1) return;
    copy_elements(context, {frame.at(given_.place), given_.dtype(), {count}, given_.strides()},
                  {frame.at(own_.place), own_.dtype(), {count}});
  }
  const Array& array() const { return own_; }

 private:
  Array given_, own_;
};

class TableLookup {
 public:
  /// The operands are the node's three, and the ids' loose length.
  TableLookup(Planner& planner, const Compiled& compiled, const Node& node,
              std::span<const Slot> operands, const Slot& out)
      : check_(node.name.empty() ? "embedding" : std::string_view(node.name)),
        serial_(planner.isa()),
        node_(node),
        tables_(compiled.graph.tables()),
        live_(*compiled.tables),
        planned_ids_(operands[0].shape()[0]),
        room_(operands[3].present() ? room_for(planned_ids_) : planned_ids_),
        ids_(planner, operands[0].layout, room_),
        bags_(contiguous_input(planner, planner.input(operands[1].layout))),
        factors_(planner, operands[2].layout, room_),
        length_(planner.input(operands[3].layout)),
        out_(planner.output(out.layout)),
        samples_(bags_.present() ? (bags_.size(0) - (node.by_lengths ? 0 : 1)) / node.keys : 1),
        offsets_(planner.reserve(8 * (node.keys * samples_ + 1))) {
    // Features that share a key would otherwise share its ids' places in the workspace.
    std::map<int64_t, int64_t> earlier;
    for (const Feature& feature : node.features) {
      const int64_t layer = earlier[feature.key]++;
      if (layer == std::ssize(layers_)) layers_.push_back(planner.reserve(16 * room_));
      features_.push_back({feature, columns_, layer});
      columns_ += pools(node) ? tables_[feature.table].width : 0;
    }
  }

  void add_phases(Planner& planner) {
    planner.add_phase(1, 1, 0, [this](const Task& task) { find_bags(task.frame); });
    // A task takes all the features of some samples, which is how the next nodes read them too.
    const int64_t features = std::ssize(features_), rows = out_.size(0);
    const int64_t width = out_.size(1) / (pools(node_) ? features : 1);
    const int64_t ids = length_.present() ? std::max(planned_ids_, room_ / 2) : planned_ids_;
    const int64_t cost = ids * (2 * width + random_row_cost) + out_.bytes();
    const Division division = divide_evenly(planner.context(), rows * features,
                                            cost / std::max<int64_t>(rows * features, 1));
    // A longer task would find the first of its addresses gone from the cache.
    const int64_t tasks = std::max<int64_t>(division.workers, std::min(division.tasks, cost >> 21));
    row_parts_ = std::min(rows, std::max(tasks, cost >> 23));
    feature_parts_ =
        pools(node_) && rows > 0 ? std::min(divide_up(tasks, row_parts_), features) : 1;
    runs_bytes_ = round_up(features * int64_t{sizeof(IdRun)}, cache_line);
    planner.add_phase(division.workers, row_parts_ * feature_parts_,
                      runs_bytes_ + ops::serving::pooling_bytes(live_.base().views()),
                      [this](const Task& task) { look_up(task); });
  }

 private:
  struct PlacedFeature : Feature {
    int64_t column;
    int64_t layer;  ///< How many earlier features have its key.
  };

  /// Checks the batch's bags, and writes their offsets.
  void find_bags(const Frame& frame) const {
    const int64_t count = length_.present() ? *frame.at<int64_t>(length_.place) : planned_ids_;
    ids_.gather(serial_, frame, count);
    factors_.gather(serial_, frame, count);
    live_.base().check_unchanged();
    auto* offsets = frame.at<int64_t>(offsets_);
    const int64_t bags = node_.keys * samples_;
    const IndexArray given = indices_of(frame, bags_);
    if (!bags_.present()) {
      offsets[0] = 0;
      offsets[1] = count;
    } else if (node_.by_lengths) {
      int64_t total = offsets[0] = 0;
      for (int64_t bag = 0; bag < bags; ++bag) {
        const int64_t length = given[bag];
        if (!below(length, count - total + 1)) [[unlikely]]
          check_.fail("lengths[{}] is {}, but only {} of the {} ids are left for it", bag, length,
                      count - total, count);
        offsets[bag + 1] = total += length;
      }
      check_.that(total == count, "the lengths add up to {}, but there are {} ids", total, count);
    } else {
      for (int64_t bag = 0, least = 0; bag <= bags; least = offsets[bag++]) {
        offsets[bag] = given[bag];
        if (offsets[bag] < least || offsets[bag] > count) [[unlikely]]
          check_.fail("offsets must ascend within [0, {}], but offsets[{}] is {}", count, bag,
                      offsets[bag]);
      }
      check_.that(offsets[bags] == count, pattern_of(IndexFault::last_offset), offsets[bags],
                  count);
      check_.that(pools(node_) || offsets[0] == 0, "the first offset must be 0, got {}",
                  offsets[0]);
    }
  }

  int64_t* addresses_of(const Frame& frame, int64_t layer) const {
    return frame.at<int64_t>(layers_[layer]);
  }

  /// The feature's ids for the rows [first, end) of the result, checked.
  IdRun ids_of(const Frame& frame, const PlacedFeature& feature, int64_t first, int64_t end) const {
    const int64_t* offsets = frame.at<int64_t>(offsets_) + feature.key * samples_;
    IdRun run{feature.table, indices_of(frame, ids_.array()), 0, 0};
    run.begin = pools(node_) ? offsets[first] : std::clamp(offsets[0], first, end);
    run.end = pools(node_) ? offsets[end] : std::clamp(offsets[samples_], first, end);
    const Table& table = tables_[feature.table];
    const int64_t least = node_.bad_ids == BadIds::refused ? 0 : no_row;
    const bool is_padded = feature.padding_id && pools(node_);
    if (!table.id_count ||
        (!is_padded && all_within(run.ids, run.begin, run.end, least, *table.id_count)))
      return run;
    int64_t* checked = addresses_of(frame, feature.layer) + room_;
    for (int64_t i = run.begin; i < run.end; ++i) {
      const int64_t id = run.ids[i];
      if ((id < least || id >= *table.id_count) && node_.bad_ids != BadIds::repaired) {
        check_.fail(pattern_of(IndexFault::id), id, i, feature.key,
                    std::upper_bound(offsets, offsets + samples_, i) - offsets - 1, *table.id_count,
                    ops::serving::TableLabel{tables_, feature.table});
      }
      checked[i] = row_of(id, *table.id_count);
      if (is_padded && checked[i] == feature.padding_id) checked[i] = no_row;
    }
    run.ids = {checked};
    return run;
  }

  void look_up(const Task& task) const {
    const Frame& frame = task.frame;
    const auto part = [](int64_t count, int64_t parts, int64_t number) {
      return std::pair(part_start(count, parts, number), part_start(count, parts, number + 1));
    };
    const auto [first, end] = part(out_.size(0), row_parts_, task.number / feature_parts_);
    const auto [low, high] =
        part(std::ssize(features_), feature_parts_, task.number % feature_parts_);
    auto* const runs = reinterpret_cast<IdRun*>(task.scratch);
    for (int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
      IdRun* last = runs;
      for (int64_t f = low; f < high; ++f) {
        if (features_[f].layer == layer) *last++ = ids_of(frame, features_[f], first, end);
      }
      int64_t* addresses = addresses_of(frame, layer);
      const Buffer copies = live_.base().locate(serial_, {runs, last}, addresses);
      RowsAhead ahead{runs, last, addresses};
      const IdRun* run = runs;
      for (int64_t f = low; f < high; ++f) {
        if (features_[f].layer != layer) continue;
        request_rows(ahead, run);
        live_.read(*run, addresses, [&] { pool(task, features_[f], *run, first, end); });
        ++run;
      }
    }
  }

  /// The runs whose first rows have not been prefetched yet.
  struct RowsAhead {
    const IdRun *next, *end;
    const int64_t* addresses;
    int64_t waiting = 0;  ///< How many prefetched rows have not been read.
  };

  // The kernel prefetches only within its call, and in a small request a feature has a few ids.
  // So the rows of the next features are asked for while this one is summed.
  void request_rows(RowsAhead& ahead, const IdRun* current) const {
    constexpr int64_t most_waiting = 64, most_of_a_run = 16;
    const auto count = [&](const IdRun& run) {
      return std::min(run.end - run.begin, most_of_a_run);
    };
    for (; ahead.next != ahead.end &&
           (ahead.next <= current + 1 ||
            (ahead.waiting < most_waiting && count(ahead.next[-1]) < most_of_a_run));
         ++ahead.next) {
      const int64_t bytes = live_.base().views()[ahead.next->table].rows.size(1);
      for (int64_t i = 0; i < count(*ahead.next); ++i)
        prefetch<CacheLevel::first>(
            reinterpret_cast<const void*>(ahead.addresses[ahead.next->begin + i]), bytes);
      ahead.waiting += count(*ahead.next);
    }
    ahead.waiting -= count(*current);
  }

  void pool(const Task& task, const PlacedFeature& feature, const IdRun& run, int64_t first,
            int64_t end) const {
    const Frame& frame = task.frame;
    const Table& table = tables_[feature.table];
    const bool counts_apart = feature.pooling == Pooling::mean && feature.padding_id;
    Bags bags{{addresses_of(frame, feature.layer)}, {}, nullptr, false, run.begin, run.end};
    if (pools(node_)) {
      bags = {bags.ids,
              {frame.at<int64_t>(offsets_) + feature.key * samples_},
              frame.at<float>(factors_.array().place),
              feature.pooling == Pooling::mean && !counts_apart,
              first,
              end};
    }
    if (bags.first == bags.last) return;
    const int64_t stride = out_.byte_stride(0);
    const Rows out{frame.at(out_.place) + bags.first * stride + 4 * feature.column,
                   bags.last - bags.first, table.width, stride, DType::float32};
    ops::serving::pool_rows(serial_.isa(), ops::serving::rows_by_address(table.width), table.type,
                            bags, out, task.scratch + runs_bytes_);
    if (counts_apart) divide_by_unpadded(feature, indices_of(frame, ids_.array()), bags, out);
  }

  void divide_by_unpadded(const Feature& feature, IndexArray ids, const Bags& bags,
                          const Rows& out) const {
    const Table& table = tables_[feature.table];
    for (int64_t bag = bags.first; bag < bags.last; ++bag) {
      int64_t length = 0;
      for (int64_t i = bags.start(bag); i < bags.start(bag + 1); ++i)
        length += row_of(ids[i], table.id_count.value_or(0)) == feature.padding_id ? 0 : 1;
      const float factor = 1.0F / static_cast<float>(std::max<int64_t>(length, 1));
      for (float& sum : std::span(out.at<float>(bag - bags.first), out.width)) sum *= factor;
    }
  }

  Check check_;
  SerialContext serial_;
  const Node& node_;
  std::span<const Table> tables_;
  const ops::serving::LiveTables& live_;
  int64_t planned_ids_, room_;
  LooseVector ids_;
  Array bags_;
  LooseVector factors_;
  Array length_, out_;
  int64_t samples_;
  Place offsets_;
  /// Each has an address for each id, and then room for the ids themselves if some are replaced.
  std::vector<Place> layers_;
  std::vector<PlacedFeature> features_;
  int64_t columns_ = 0;
  int64_t row_parts_ = 0, feature_parts_ = 0, runs_bytes_ = 0;
};

}  // namespace

Slot plan_embedding(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  Check("embedding")
      .that(builder.compiled().tables != nullptr,
            "the program was made without its tables' rows, so it can only be given to a writer");
  const Slot operands[] = {call.inputs[0], call.input(1), as_floats(builder, call.input(2)),
                           builder.loose_length(call.inputs[0])};
  const Slot out = builder.allocate(DType::float32, call.shape, {0, 1});
  Planner planner(builder.context(), "embedding");
  planner.keep(std::make_shared<TableLookup>(planner, builder.compiled(), call.node, operands, out))
      .add_phases(planner);
  builder.call(planner.plan(), operands, out);
  return out;
}

}  // namespace opsmith::graph
