#pragma once

#include <map>
#include <mutex>
#include <span>

#include "common/page.h"

namespace muster::internal {

// Gives out the page's lanes. Every member of one arrives at the same key with no communication,
// since all make their groups in the same order. Each returns null once the page is full.
// Thread-safe.
class LaneTable {
 public:
  explicit LaneTable(Page& page) : page_(page) {}

  // `maker` tells apart those who may make groups of the same ranks in no fixed order.
  Lane* OfGroup(std::span<const int> members, std::string_view maker);
  // For a group whose members are unknown, but share an id.
  Lane* OfId(uint64_t id, int size);
  // The messages from one member of `group` to another, by their places in it. `peer` is the rank
  // of the one that this is not, or -1.
  Lane* OfPair(const Lane& group, int from, int to, int peer);

 private:
  Lane* Add(const LaneIdentity& identity);

  Page& page_;
  std::mutex mutex_;
  std::map<uint64_t, uint64_t> num_alike_;
  std::map<uint64_t, Lane*> by_key_;
};

}  // namespace muster::internal
