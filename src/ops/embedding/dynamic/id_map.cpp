#include "ops/embedding/dynamic/id_map.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "opsmith/dynamic_embedding.h"

namespace opsmith::ops::embedding {

IdMap::IdMap(bool by_score, bool by_tiebreak) {
  if (by_score) by_score_.emplace(LeastRows::By::score);
  if (by_tiebreak) by_tiebreak_.emplace(LeastRows::By::tiebreak);
  reserve(1);
}

int64_t IdMap::bytes() const {
  const int64_t orders = int64_t{by_score_.has_value()} + int64_t{by_tiebreak_.has_value()};
  return index_.bytes() + extent_ * int64_t{sizeof(IdRecord)} + orders * LeastRows::bytes(extent_) +
         static_cast<int64_t>(free_rows_.capacity() * sizeof(int32_t));
}

void IdMap::reserve(int64_t rows) {
  records_.reserve(rows);
  if (by_score_) by_score_->reserve(rows);
  if (by_tiebreak_) by_tiebreak_->reserve(rows);
  index_.reserve(records(), rows);
}

void IdMap::add_to_orders(int64_t row) {
  if (by_score_) by_score_->lower(records(), row);
  if (by_tiebreak_) by_tiebreak_->lower(records(), row);
}

std::vector<int32_t> IdMap::insert(std::span<const IdRecord> records) {
  std::vector<int32_t> rows(records.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    if (free_rows_.empty()) {
      rows[i] = static_cast<int32_t>(extent_++);
    } else {
      rows[i] = free_rows_.back();
      free_rows_.pop_back();
    }
    records_[rows[i]] = records[i];
    add_to_orders(rows[i]);
  }
  index_.insert(records_.data(), rows);
  return rows;
}

void IdMap::erase(std::span<const int32_t> rows) {
  free_rows_.insert(free_rows_.end(), rows.begin(), rows.end());
  index_.erase(records(), rows);
  for (const int32_t row : rows) records_[row].score = records_[row].tiebreak = IdRecord::vacant;
}

int64_t IdMap::drop(LeastRows& order, int64_t count, uint64_t limit,
                    FunctionRef<bool(int32_t)> is_held) {
  const size_t before = free_rows_.size();
  order.take(records(), extent_, count, limit, is_held, free_rows_);
  index_.erase(records(), std::span(free_rows_).subspan(before));
  return static_cast<int64_t>(free_rows_.size() - before);
}

int64_t IdMap::drop_by_score(int64_t count, uint32_t limit, FunctionRef<bool(int32_t)> is_held) {
  if (!by_score_ || limit == 0) return 0;
  return drop(*by_score_, count, by_score_->key_of(limit, 0) - 1, is_held);
}

int64_t IdMap::drop_by_tiebreak(uint32_t limit, FunctionRef<bool(int32_t)> is_held) {
  if (!by_tiebreak_ || limit == 0) return 0;
  return drop(*by_tiebreak_, size(), by_tiebreak_->key_of(0, limit - 1), is_held);
}

void IdMap::for_each_row(FunctionRef<void(int64_t, int64_t)> body) const {
  for (int64_t row = 0, i = 0; row < extent_; ++row) {
    if (records_[row].score != IdRecord::vacant) body(i++, row);
  }
}

void IdMap::halve_scores() {
  for (int64_t row = 0; row < extent_; ++row) {
    uint32_t& score = records_[row].score;
    if (score == IdRecord::vacant || score == 0) continue;
    score /= 2;
    if (by_score_) by_score_->lower(records(), row);
  }
}

void IdMap::restore(const Check& check, int64_t count, FunctionRef<IdRecord(int64_t)> record,
                    std::span<const int64_t> free_rows) {
  extent_ = count + std::ssize(free_rows);
  check.that(extent_ <= max_dynamic_rows, "a table holds at most {} rows, got {}", max_dynamic_rows,
             extent_);
  reserve(extent_);
  for (const int64_t row : free_rows) {
    check.that(below(row, extent_) && records_[row].score != IdRecord::vacant,
               "the free rows must be distinct and below {}, but one is {}", extent_, row);
    records_[row].score = records_[row].tiebreak = IdRecord::vacant;
  }
  free_rows_.assign(free_rows.begin(), free_rows.end());

  // In blocks, so that copies of one id are found before they can fill a segment of the index.
  constexpr size_t block = 128;
  std::vector<int64_t> ids;
  std::vector<int32_t> rows;
  for_each_row([&](int64_t i, int64_t row) {
    records_[row] = record(i);
    add_to_orders(row);
    ids.push_back(records_[row].id);
    rows.push_back(static_cast<int32_t>(row));
    if (rows.size() < block && i + 1 < count) return;
    index_.insert(records(), rows);
    find(ids.data(), std::ssize(ids), [&](int64_t j, int32_t found) {
      check.that(found == rows[j], "id {} is there twice", ids[j]);
    });
    ids.clear();
    rows.clear();
  });
}

}  // namespace opsmith::ops::embedding
