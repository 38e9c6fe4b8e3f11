// Turns the group's offsets into links, which tell the row kernels where everything goes.
//
// Every rank holds all counts, so the sender works out the whole way of each slot, and neither a
// relay nor the receiver sorts anything. Each functor here handles one index, on any device.
#pragma once

#include <cstdint>

#include "kernels/dispatch/marks.h"
#include "kernels/dispatch/offsets.h"

namespace muster::kernels {

// Where a slot ends. It travels with its token in a plan's first dispatch.
struct Destination {
  int32_t owner;     // Its expert's rank, or -1 if it is not this record's to carry.
  int32_t position;  // In the lane by which it reaches that rank.
  int32_t row;       // There. -1 if it is past the capacity, though its record has been counted.
};

// The way of each of this rank's slots.
struct SlotRows {
  MUSTER_HOST_DEVICE Destination DestinationOf(int64_t slot) const {
    const Placement& placement = routes.placement;
    const int32_t expert = routes.ExpertOf(slot);
    if (expert == kSkipSlot) return {-1, 0, -1};
    const int32_t owner = placement.OwnerOf(expert);
    const int64_t row = bin_start[expert] + numbering.Of(slot, &Ordinals::expert, expert);
    const int32_t bin = placement.BinOfRank(owner);
    const int64_t position =
        bin_start[bin] + numbering.Of(routes.CarrierOf(slot, owner), &Ordinals::rank, bin);
    return {owner, static_cast<int32_t>(Min<int64_t>(position, INT32_MAX)),
            row < capacity ? static_cast<int32_t>(row) : -1};
  }

  // The record that takes a slot to another host.
  MUSTER_HOST_DEVICE Link ToRelay(int64_t slot, int32_t host) const {
    const Placement& placement = routes.placement;
    const int64_t position =
        numbering.Of(routes.CarrierToHost(slot, host), &Ordinals::host, placement.BinOfHost(host));
    return {placement.hosts.RelayOf(placement.rank, host), static_cast<int32_t>(position)};
  }

  Routes routes;
  Numbering numbering;       // From CountRoutes.
  const int32_t* bin_start;  // From PlaceBins.
  int32_t capacity;
};

// N tokens, and where their slots lead on this rank.
struct LinkSet {
  Link* by_slot;  // [N, K]
  // [N, K]: a token's distinct links, in the order in which combine adds them. That is the lanes to
  // lower ranks, the local rows, then the lanes to higher ranks, and Link::None() to the end.
  Link* by_token;
  Link* origins;  // [N]: the record in which each has arrived. Null for the rank's own tokens.
  int64_t num_tokens;
};

// Makes one token's links, and sends its slots' weights and destinations along them.
struct Linker {
  // `slots` gives each slot's Destination, its next hop if that is on another rank, and its weight.
  template <typename Slots>
  MUSTER_HOST_DEVICE void LinkToken(int64_t token, const Slots& slots) const {
    Link* by_slot = set.by_slot + token * top_k;
    Link* hops = set.by_token + token * top_k;  // Until Order fills it.
    for (int32_t k = 0; k < top_k; ++k) {
      const Destination end = slots.DestinationOf(k);
      Link hop = end.owner < 0 || end.owner == rank ? Link::None() : slots.HopTo(k, end);
      if (hop.is_wire() && (hop.index < 0 || hop.index >= ends.lanes[hop.peer].room)) {
        hop = Link::None();
      }
      hops[k] = hop;
      by_slot[k] = end.row >= 0 ? hop : Link::None();
      if (hop.is_wire()) {
        Destination* record = ends.As<Destination>(hop);
        if (IsFirstToPeer(hops, k)) {
          for (int32_t each = 0; each < top_k; ++each) record[each].owner = -1;
        }
        record[k] = end;
        weights.As<float>(hop)[k] = slots.WeightOf(k);
      } else if (end.owner == rank && end.row >= 0 && end.row < num_rows) {
        by_slot[k] = Link::ToRow(end.row);
        row_weights[end.row] = slots.WeightOf(k);
      }
    }
    Order(by_slot, hops);
  }

  MUSTER_HOST_DEVICE static bool IsFirstToPeer(const Link* hops, int32_t k) {
    for (int32_t earlier = 0; earlier < k; ++earlier) {
      if (hops[earlier].peer == hops[k].peer) return false;
    }
    return true;
  }

  MUSTER_HOST_DEVICE int64_t KeyOf(Link link) const {
    if (link.is_none()) return INT64_MAX;
    return int64_t{link.is_row() ? rank : link.peer} << 32 | link.index;
  }

  MUSTER_HOST_DEVICE void Order(const Link* unordered, Link* ordered) const {
    int64_t previous = -1;
    for (int32_t place = 0; place < top_k; ++place) {
      Link next = Link::None();
      int64_t least = INT64_MAX;
      for (int32_t k = 0; k < top_k && previous != INT64_MAX; ++k) {
        const int64_t key = KeyOf(unordered[k]);
        if (key > previous && key < least) {
          next = unordered[k];
          least = key;
        }
      }
      ordered[place] = next;
      previous = least;
    }
  }

  LinkSet set;  // Out
  int32_t top_k;
  int32_t rank;
  int64_t num_rows;
  float* row_weights;  // Out [S]
  Wire weights;        // Out: those parts of the sent side's records.
  Wire ends;
};

// For each of the rank's own tokens: links it. To save a launch, it also stamps the first hop.
struct LinkOwnTokens {
  struct Slots {
    MUSTER_HOST_DEVICE Destination DestinationOf(int32_t k) const {
      return rows.DestinationOf(first + k);
    }
    MUSTER_HOST_DEVICE Link HopTo(int32_t k, const Destination& end) const {
      const Placement& placement = rows.routes.placement;
      if (placement.hosts.AreTogether(end.owner, placement.rank)) return {end.owner, end.position};
      return rows.ToRelay(first + k, placement.hosts.HostOf(end.owner));
    }
    MUSTER_HOST_DEVICE float WeightOf(int32_t k) const { return weights[first + k]; }

    const SlotRows& rows;
    const float* weights;
    int64_t first;
  };

  MUSTER_HOST_DEVICE void operator()(int64_t token) const {
    stamp(token);
    if (token >= linker.set.num_tokens) return;
    linker.LinkToken(token, Slots{rows, weights, token * linker.top_k});
  }

  Linker linker;
  SlotRows rows;
  const float* weights;  // [T, K]
  StampLanes stamp;
};

// For each record that one hop has room for: links the token that has arrived in it, if one has.
// An aborted exchange leaves garbage, and the kernels queued behind it still run, so it trusts
// nothing that it reads.
struct AdoptTokens {
  struct Slots {
    MUSTER_HOST_DEVICE Destination DestinationOf(int32_t k) const {
      return origin.is_none() ? Destination{-1, 0, -1} : adopter.ends.As<Destination>(origin)[k];
    }
    MUSTER_HOST_DEVICE Link HopTo(int32_t /*k*/, const Destination& end) const {
      const Placement& placement = adopter.placement;
      const bool is_neighbour =
          end.owner < placement.num_ranks && placement.hosts.AreTogether(end.owner, placement.rank);
      return is_neighbour && !adopter.is_inside ? Link{end.owner, end.position} : Link::None();
    }
    MUSTER_HOST_DEVICE float WeightOf(int32_t k) const {
      return adopter.weights.As<float>(origin)[k];
    }

    const AdoptTokens& adopter;
    Link origin;
  };

  MUSTER_HOST_DEVICE void operator()(int64_t token) const {
    const Link origin = linker.set.origins[token] =
        ends.FindRecord(first + token, placement.num_ranks);
    linker.LinkToken(token, Slots{*this, origin});
  }

  Linker linker;
  Placement placement;
  bool is_inside;  // The hop is the last one, inside the host.
  int64_t first;   // Its first record, among the received side's.
  Wire weights;    // Those parts of the received side's records.
  Wire ends;
};

// For each slot: its id if it has a row, and else kSkipSlot. For an engine that checks nothing.
struct KeepRoutedIds {
  MUSTER_HOST_DEVICE void operator()(int64_t slot) const {
    ids[slot] = rows.DestinationOf(slot).row < 0 ? kSkipSlot : rows.routes.ids.AsInt(slot);
  }

  SlotRows rows;
  int64_t* ids;  // Out [T, K]
};

// For each row: a link to itself, or none if it is empty. With these, the row kernels work on a
// tensor row by row.
struct LinkRowsToThemselves {
  MUSTER_HOST_DEVICE void operator()(int64_t row) const {
    int32_t low = 0;  // Becomes the first range that ends after `row`.
    for (int32_t high = num_ranges; low < high;) {
      const int32_t middle = (low + high) / 2;
      if (empty_rows[middle].end > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    const bool empty = low < num_ranges && empty_rows[low].begin <= row;
    links[row] = empty ? Link::None() : Link::ToRow(static_cast<int32_t>(row));
  }

  const RowRange* empty_rows;  // Ascending.
  int32_t num_ranges;
  Link* links;  // Out [S, 1]
};

// Where N tokens have one kind of their data: in an array, or in the records that they came in.
struct TokenData {
  // Null for a record that is not in use.
  MUSTER_HOST_DEVICE char* At(int64_t token, int64_t bytes_per_token) const {
    if (origins == nullptr) return static_cast<char*>(array) + token * bytes_per_token;
    return origins[token].is_none() ? nullptr : records.At(origins[token]);
  }
  static TokenData In(const void* array) { return {const_cast<void*>(array)}; }

  void* array;
  const Link* origins;
  Wire records;
};

// For each slot: moves its weight along its link.
struct ScatterWeights {
  MUSTER_HOST_DEVICE void operator()(int64_t slot) const {
    const Link link = slot_links[slot];
    if (link.is_none()) return;
    const int64_t k = slot % top_k;
    const float weight = reinterpret_cast<float*>(slots.At(slot / top_k, top_k * sizeof(float)))[k];
    (link.is_row() ? rows[link.index] : wire.As<float>(link)[k]) = weight;
  }

  const Link* slot_links;  // [N, K]
  int32_t top_k;
  TokenData slots;  // [N, K]
  float* rows;      // Out [S]
  Wire wire;        // Out
};

// For each slot: the reverse of ScatterWeights. A slot with no link gets 0.
struct GatherWeights {
  MUSTER_HOST_DEVICE void operator()(int64_t slot) const {
    auto* to = reinterpret_cast<float*>(slots.At(slot / top_k, top_k * sizeof(float)));
    if (to == nullptr) return;
    const Link link = slot_links[slot];
    const int64_t k = slot % top_k;
    float value = 0;
    if (link.is_row() && rows != nullptr) value = rows[link.index];
    if (link.is_wire()) value = wire.As<float>(link)[k];
    to[k] = value;
  }

  const Link* slot_links;  // [N, K]
  int32_t top_k;
  const float* rows;  // [S], or null for zeros.
  Wire wire;
  TokenData slots;  // Out [N, K]
};

}  // namespace muster::kernels
