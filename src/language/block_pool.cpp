#include "language/block_pool.h"

#include <algorithm>

namespace opsmith::language {

int32_t BlockPool::take() {
  int32_t block = 0;
  if (!empty_.empty()) {
    block = empty_.back();
    empty_.pop_back();
  } else if (std::ssize(blocks_) < capacity_) {
    block = static_cast<int32_t>(blocks_.size());
    blocks_.emplace_back();
  } else {
    block = idle_.front();
    idle_.pop_front();
    if (const auto name = std::exchange(blocks_[block].name, std::nullopt)) names_.erase(*name);
  }
  blocks_[block].users = 1;
  ++in_use_;
  return block;
}

void BlockPool::share(int32_t block) {
  if (blocks_[block].users++ > 0) return;
  idle_.erase(blocks_[block].place);
  ++in_use_;
}

void BlockPool::release(int32_t block) {
  Block& own = blocks_[block];
  if (--own.users > 0) return;
  --in_use_;
  if (own.name) {
    own.place = idle_.insert(idle_.end(), block);
  } else {
    empty_.push_back(block);
  }
}

BlockPool::Name BlockPool::name_of(Prefix before, std::span<const int64_t> tokens) {
  Name name{before, {}};
  std::copy_n(tokens.begin(), block_tokens, name.second.begin());
  return name;
}

std::optional<BlockPool::Named> BlockPool::find(Prefix before,
                                                std::span<const int64_t> tokens) const {
  const auto found = names_.find(name_of(before, tokens));
  return found == names_.end() ? std::nullopt : std::optional(found->second);
}

BlockPool::Prefix BlockPool::name(int32_t block, Prefix before, std::span<const int64_t> tokens) {
  const auto [entry, added] =
      names_.try_emplace(name_of(before, tokens), Named{block, ++last_prefix_});
  if (added) blocks_[block].name = entry;
  return entry->second.prefix;
}

}  // namespace opsmith::language
