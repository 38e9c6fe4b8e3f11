#include "worker/profiler/lane_table.h"

namespace muster::internal {
namespace {

// SplitMix64's finaliser, which is the same in every process.
uint64_t Mix(uint64_t hash, uint64_t value) {
  uint64_t bits = (hash ^ value) + 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

}  // namespace

Lane* LaneTable::OfGroup(std::span<const int> members, std::string_view maker) {
  uint64_t hash = 0;
  for (const int rank : members) hash = Mix(hash, rank);
  for (const char letter : maker) hash = Mix(hash, static_cast<unsigned char>(letter));
  const std::lock_guard lock(mutex_);
  return Add({Mix(hash, num_alike_[hash]++), static_cast<int32_t>(members.size())});
}

Lane* LaneTable::OfId(uint64_t id, int size) {
  const std::lock_guard lock(mutex_);
  return Add({Mix(id, size), size});
}

Lane* LaneTable::OfPair(const Lane& group, int from, int to, int peer) {
  const std::lock_guard lock(mutex_);
  return Add({Mix(Mix(group.identity.key, from), to), 2, peer, /*is_pair=*/1});
}

Lane* LaneTable::Add(const LaneIdentity& identity) {
  if (const auto known = by_key_.find(identity.key); known != by_key_.end()) return known->second;
  const uint32_t index = page_.num_lanes.load();
  if (index >= page_.lanes.size()) return nullptr;
  page_.lanes[index].identity = identity;
  page_.num_lanes.store(index + 1);
  return by_key_[identity.key] = &page_.lanes[index];
}

}  // namespace muster::internal
