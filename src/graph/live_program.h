#pragma once

// What the copies of a `Program` share: its latest revision, which a delta replaces.

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "base/check.h"
#include "base/fork_guard.h"
#include "base/path.h"
#include "graph/compiled.h"

namespace opsmith::graph {

class LiveProgram {
 public:
  LiveProgram(std::shared_ptr<const Compiled> compiled, std::optional<Revision> revision);

  std::shared_ptr<const Compiled> compiled() const;
  /// Whether `compiled` would give this one. It takes no lock.
  bool is_latest(const Compiled* known) const { return known == latest_.load(); }
  std::optional<Revision> revision() const;
  const Graph& first_graph() const { return first_graph_; }

  void apply_delta(const Context& context, const Path& path);
  void save(const Context& context, const Path& path);
  std::vector<int64_t> ids_of(int64_t table);
  void copy_rows(const Context& context, int64_t table, const ConstView& ids, const View& out);

 private:
  /// Fails unless there is such a table, and it has rows.
  const ops::serving::LiveTables& tables_with(const Check& check, int64_t table) const;

  const Graph first_graph_;
  const std::shared_ptr<ops::serving::LiveTables> tables_;
  /// Held for the whole of a delta or a save. The mutex below it guards what they replace.
  std::mutex turn_;
  mutable std::mutex swap_;
  std::shared_ptr<const Compiled> compiled_;
  std::atomic<const Compiled*> latest_;
  std::optional<Revision> revision_;
  // A child that was forked in the middle of a delta has the old revision, and can apply it again.
  ForkGuard hold_swap_ = hold_during_fork(swap_);
  ForkGuard free_turn_{{.in_child = [this] { std::construct_at(&turn_); }}};
};

}  // namespace opsmith::graph
