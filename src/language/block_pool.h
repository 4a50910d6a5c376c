#pragma once

// The books of the cache: who uses each block, and which tokens the full ones hold.
//
// A full block is named by its tokens and by the name of the block before it, so equal names mean
// equal sequences, with no hash that could collide. A named block that nobody uses stays until its
// room is needed, and the one that was used longest ago goes first.

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/attention/kernels.h"

namespace opsmith::language {

class BlockPool {
 public:
  /// It stands for all the tokens up to the end of some block. The pool's own are positive, so a
  /// sequence can start from any other.
  using Prefix = int64_t;
  struct Named {
    int32_t block;
    Prefix prefix;
  };

  explicit BlockPool(int64_t capacity) : capacity_(capacity) {}

  int64_t capacity() const { return capacity_; }
  int64_t available() const { return capacity_ - in_use_; }
  bool is_shared(int32_t block) const { return blocks_[block].users > 1; }

  /// One must be available.
  int32_t take();
  void share(int32_t block);
  void release(int32_t block);

  /// `tokens` starts with those of one block.
  std::optional<Named> find(Prefix before, std::span<const int64_t> tokens) const;
  /// If another block has that name already, this one stays without.
  Prefix name(int32_t block, Prefix before, std::span<const int64_t> tokens);

 private:
  using Name = std::pair<Prefix, std::array<int32_t, block_tokens>>;
  using Names = std::map<Name, Named>;
  struct Block {
    int64_t users = 0;
    std::optional<Names::iterator> name{};
    std::list<int32_t>::iterator place{};  ///< Among the idle ones.
  };
  static Name name_of(Prefix before, std::span<const int64_t> tokens);

  int64_t capacity_;
  int64_t in_use_ = 0;
  Prefix last_prefix_ = 0;
  std::vector<Block> blocks_;  ///< Those that have ever been taken.
  std::vector<int32_t> empty_;
  std::list<int32_t> idle_;  ///< Named, and without a user.
  Names names_;
};

}  // namespace opsmith::language
