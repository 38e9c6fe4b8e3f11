// Where tokens lie on their way between two ranks.
//
// A lane leads from one rank to another, and has a record for each token. The record holds the
// token's row and all that travels with it, so a lane is one message. A rank has lanes to the other
// members of its host, and to one relay on each other host. Combine runs the same lanes backwards.
#pragma once

#include <cstdint>

#include "kernels/dispatch/counts.h"

namespace muster::kernels {

// Where a slot leads from this rank: to a row of a local expert, to a record in the lane to a peer,
// or nowhere.
struct alignas(8) Link {
  static constexpr int32_t kNone = -1;
  static constexpr int32_t kRow = -2;

  MUSTER_HOST_DEVICE static Link None() { return {kNone, 0}; }
  MUSTER_HOST_DEVICE static Link ToRow(int32_t row) { return {kRow, row}; }

  MUSTER_HOST_DEVICE bool is_none() const { return peer == kNone; }
  MUSTER_HOST_DEVICE bool is_row() const { return peer == kRow; }
  MUSTER_HOST_DEVICE bool is_wire() const { return peer >= 0; }

  int32_t peer;  // In the group.
  int32_t index;
};

// A rank's lanes of one side are laid out in order: those between hosts, and then those inside its
// host, each by peer.
struct Lane {
  static constexpr int64_t kHeaderBytes = 64;  // Before its records, for a CallMark.

  // Of its header, in a buffer of all the side's lanes.
  MUSTER_HOST_DEVICE int64_t Offset(int64_t record_bytes) const {
    return first * record_bytes + number * kHeaderBytes;
  }

  int64_t first;   // The room of the lanes before it.
  int32_t number;  // Of those, how many have any.
  int32_t room;    // In records. In static mode it is fixed, and else it is `count`.
  int32_t count;   // The records that are in use.
};

// Of a dispatch.
enum class Side { kSent, kReceived };

// How many tokens go down each lane of a group.
struct Traffic {
  struct Extent {
    int32_t room;
    int32_t count;
  };

  MUSTER_HOST_DEVICE Extent Between(int32_t from, int32_t to) const {
    const Hosts& hosts = placement.hosts;
    const int32_t host = hosts.HostOf(to);
    int64_t room = 0;
    int64_t count = 0;
    if (hosts.HostOf(from) == host) {
      if (from == to) return {};
      hosts.ForEachSourceOf(from, [&](int32_t source) {
        room += pair_capacity;
        count += CountOf(source, placement.BinOfRank(to));
      });
    } else if (hosts.RelayOf(from, host) == to) {
      room = Min<int64_t>(max_tokens, int64_t{pair_capacity} * hosts.SizeOf(host));
      count = CountOf(from, placement.BinOfHost(host));
    }
    if (max_tokens == 0) room = Min<int64_t>(count, INT32_MAX);
    return {static_cast<int32_t>(room), static_cast<int32_t>(Min(count, room))};
  }

  MUSTER_HOST_DEVICE Extent Of(Side side, int32_t peer) const {
    return side == Side::kSent ? Between(placement.rank, peer) : Between(peer, placement.rank);
  }

  // Where this rank's tokens for `owner` start, in the lane by which they reach it.
  MUSTER_HOST_DEVICE int32_t StartFor(int32_t owner) const {
    const Hosts& hosts = placement.hosts;
    int64_t total = 0;
    int64_t start = 0;
    hosts.ForEachSourceOf(hosts.RelayOf(placement.rank, hosts.HostOf(owner)), [&](int32_t source) {
      if (source == placement.rank) start = total;
      total += CountOf(source, placement.BinOfRank(owner));
    });
    return static_cast<int32_t>(Min<int64_t>(start, INT32_MAX));
  }

  MUSTER_HOST_DEVICE bool IsInside(int32_t peer) const {
    return placement.hosts.AreTogether(peer, placement.rank);
  }

  // Fills in a side's lanes, one after another.
  void LayOut(Side side, Lane* lanes) const {
    Lane next = {};
    for (const bool is_inside : {false, true}) {
      for (int32_t peer = 0; peer < placement.num_ranks; ++peer) {
        if (IsInside(peer) != is_inside) continue;
        const Extent extent = Of(side, peer);
        lanes[peer] = {next.first, next.number, extent.room, extent.count};
        next.first += extent.room;
        next.number += extent.room > 0 ? 1 : 0;
      }
    }
  }

  MUSTER_HOST_DEVICE int32_t CountOf(int32_t source, int32_t bin) const {
    return counts.data != nullptr ? Max(counts.bins(source)[bin], 0) : 0;
  }

  Placement placement;
  CountTable counts;  // Every rank's. With no data, only a static layer's rooms can be had.
  // Both are 0 in eager mode.
  int32_t max_tokens;
  int32_t pair_capacity;
};

// One side's lanes during one call, and one part of their records.
struct Wire {
  // Aligned to 16 bytes.
  MUSTER_HOST_DEVICE char* At(Link link) const {
    char* lane = mapped != nullptr ? mapped[link.peer] : nullptr;
    if (lane == nullptr) lane = HeaderOf(link.peer) + Lane::kHeaderBytes;
    return lane + link.index * record_bytes + offset;
  }
  template <typename T>
  MUSTER_HOST_DEVICE T* As(Link link) const {
    return reinterpret_cast<T*>(At(link));
  }
  MUSTER_HOST_DEVICE char* HeaderOf(int32_t peer) const {
    return buffer + lanes[peer].Offset(record_bytes);
  }
  MUSTER_HOST_DEVICE bool IsMessage(int32_t peer) const {
    return lanes[peer].room > 0 && (mapped == nullptr || mapped[peer] == nullptr);
  }
  // By its number among all of the side's. None if it is not in use.
  MUSTER_HOST_DEVICE Link FindRecord(int64_t record, int32_t num_ranks) const {
    for (int32_t peer = 0; peer < num_ranks; ++peer) {
      const int64_t index = record - lanes[peer].first;
      if (index >= 0 && index < lanes[peer].count) return {peer, static_cast<int32_t>(index)};
    }
    return Link::None();
  }
  MUSTER_HOST_DEVICE Wire Part(int64_t at) const {
    return {lanes, buffer, mapped, record_bytes, at};
  }

  const Lane* lanes;    // [R]
  char* buffer;         // Of the lanes that go through the communicator.
  char* const* mapped;  // [R]: the others, which are in peer memory. It may be null.
  int64_t record_bytes;
  int64_t offset;
};

}  // namespace muster::kernels
