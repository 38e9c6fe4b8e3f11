// Turns the group's counts into links, which tell the row kernels where everything goes.
//
// Every rank holds all counts, so the sender works out the final row of each slot on its
// destination, and the receiver sorts nothing. Each functor here handles one index, on any device.
#pragma once

#include <cstdint>

#include "kernels/counts.h"

namespace muster::kernels {

// Where a slot leads from this rank: to a row of a local expert, to a position on the wire, or
// nowhere. The wire holds the tokens bound for other ranks, by rank and then by token.
struct Link {
  MUSTER_HOST_DEVICE static Link None() { return {-1}; }
  MUSTER_HOST_DEVICE static Link ToRow(int32_t row) { return {row}; }
  MUSTER_HOST_DEVICE static Link ToWire(int32_t position) { return {-2 - position}; }

  MUSTER_HOST_DEVICE bool is_none() const { return code == -1; }
  MUSTER_HOST_DEVICE bool is_row() const { return code >= 0; }
  MUSTER_HOST_DEVICE bool is_wire() const { return code < -1; }
  // The row or the position, wide enough to multiply by a row's size.
  MUSTER_HOST_DEVICE int64_t index() const { return is_row() ? code : -2 - code; }

  int32_t code;
};

inline constexpr int kNoLinkByte = 0xFF;  // Memory filled with this holds Link::None().

struct RowRange {
  int32_t begin;
  int32_t end;
};

// For each expert: the rows that it gets in all, and how many come from lower ranks.
struct TallyExperts {
  MUSTER_HOST_DEVICE void operator()(int64_t expert) const {
    int32_t sum = 0;
    for (int32_t source = 0; source < placement.num_ranks; ++source) {
      if (source == placement.rank) bin_start[expert] = sum;
      sum += counts.bins(source)[expert];
    }
    num_rows[expert] = sum;
  }

  Placement placement;
  CountTable counts;
  int32_t* num_rows;   // Out [E]
  int32_t* bin_start;  // Out [E], relative to the expert's block.
};

// For each bin: where this rank's part of it starts, among the owner's rows or on the wire.
struct PlaceBins {
  MUSTER_HOST_DEVICE void operator()(int64_t bin) const {
    int32_t start = 0;
    if (bin >= placement.num_experts) {
      for (int32_t lower = placement.BinOfRank(0); lower < bin; ++lower) {
        if (lower != placement.BinOfRank(placement.rank)) {
          start += counts.bins(placement.rank)[lower];
        }
      }
      bin_start[bin] = start;
      return;
    }
    const int64_t local_expert = bin % placement.experts_per_rank();
    for (int64_t lower = bin - local_expert; lower < bin; ++lower) {
      start += static_cast<int32_t>(placement.Padded(num_rows[lower]));
    }
    bin_start[bin] += start;
    if (placement.OwnerOf(bin) == placement.rank) {
      padding[local_expert] = {start + num_rows[bin],
                               start + static_cast<int32_t>(placement.Padded(num_rows[bin]))};
    }
  }

  Placement placement;
  CountTable counts;
  const int32_t* num_rows;  // [E]
  int32_t* bin_start;       // [E + R]. The first E come from TallyExperts.
  RowRange* padding;        // Out [local experts]
};

// For each slot: its link here and, if it leaves this rank, its link on the destination.
struct LinkSlots {
  MUSTER_HOST_DEVICE void operator()(int64_t slot) const {
    const Placement& placement = routes.placement;
    const int64_t expert = routes.ids.AsInt(slot);
    if (!placement.IsExpert(expert)) {
      links[slot] = Link::None();
      return;
    }
    const Link row = Link::ToRow(bin_start[expert] + expert_ordinal[slot]);
    const int32_t owner = placement.OwnerOf(expert);
    if (owner == placement.rank) {
      links[slot] = row;
      return;
    }
    const Link wire =
        Link::ToWire(bin_start[placement.BinOfRank(owner)] + rank_ordinal[routes.CarrierOf(slot)]);
    links[slot] = wire;
    remote_links[wire.index() * routes.top_k + slot % routes.top_k] = row;
  }

  Routes routes;
  const int32_t* expert_ordinal;
  const int32_t* rank_ordinal;
  const int32_t* bin_start;
  Link* links;         // Out [T, K]
  Link* remote_links;  // Out [wire, K]. Filled with Link::None() beforehand.
};

// For each token: its distinct links, in the order in which combine adds them. That is the wire
// from lower ranks, the local rows, then the wire from higher ranks, and Link::None() to the end.
struct OrderLinks {
  MUSTER_HOST_DEVICE int64_t KeyOf(Link link) const {
    if (link.is_none()) return kLast;
    if (link.is_row()) return (int64_t{1} << 32) + link.index();
    return link.index() < wire_to_lower_ranks ? link.index() : (int64_t{2} << 32) + link.index();
  }

  MUSTER_HOST_DEVICE void operator()(int64_t token) const {
    const Link* unordered = slot_links + token * top_k;
    int64_t previous = -1;
    for (int32_t place = 0; place < top_k; ++place) {
      Link next = Link::None();
      int64_t least = kLast;
      for (int32_t k = 0; k < top_k && previous != kLast; ++k) {
        const int64_t key = KeyOf(unordered[k]);
        if (key > previous && key < least) {
          next = unordered[k];
          least = key;
        }
      }
      token_links[token * top_k + place] = next;
      previous = least;
    }
  }

  static constexpr int64_t kLast = int64_t{3} << 32;
  const Link* slot_links;  // [N, K]
  int32_t top_k;
  int64_t wire_to_lower_ranks;
  Link* token_links;  // Out [N, K]
};

// For each token that has arrived: OrderLinks, once any link that leads to none of this rank's rows
// has been cut. An aborted exchange leaves garbage, and the kernels queued behind it still run.
struct AdoptLinks {
  MUSTER_HOST_DEVICE void operator()(int64_t token) const {
    for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      const Link link = slot_links[slot];
      if (!link.is_row() || link.index() >= num_rows) slot_links[slot] = Link::None();
    }
    OrderLinks{slot_links, top_k, 0, token_links}(token);
  }

  Link* slot_links;  // [N, K]
  int32_t top_k;
  int64_t num_rows;
  Link* token_links;  // Out [N, K]
};

// For each slot: moves its weight along its link.
struct ScatterWeights {
  MUSTER_HOST_DEVICE void operator()(int64_t slot) const {
    const Link link = slot_links[slot];
    if (link.is_row()) rows[link.index()] = slots[slot];
    if (link.is_wire()) wire[link.index() * top_k + slot % top_k] = slots[slot];
  }

  const Link* slot_links;  // [N, K]
  int32_t top_k;
  const float* slots;  // [N, K]
  float* rows;         // Out [S]
  float* wire;         // Out [wire, K]
};

// For each slot: the reverse of ScatterWeights. A slot with no link gets 0.
struct GatherWeights {
  MUSTER_HOST_DEVICE void operator()(int64_t slot) const {
    const Link link = slot_links[slot];
    float value = 0;
    if (link.is_row() && rows != nullptr) value = rows[link.index()];
    if (link.is_wire()) value = wire[link.index() * top_k + slot % top_k];
    slots[slot] = value;
  }

  const Link* slot_links;  // [N, K]
  int32_t top_k;
  const float* rows;  // [S], or null for zeros.
  const float* wire;  // [wire, K]
  float* slots;       // Out [N, K]
};

}  // namespace muster::kernels
