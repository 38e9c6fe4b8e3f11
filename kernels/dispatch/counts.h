// The counts that the ranks of an expert-parallel group exchange before any token moves.
//
// A slot is one of a token's K choices: slot t * K + k is choice k of token t.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/calls.h"
#include "kernels/dispatch/hosts.h"

namespace muster::kernels {

// How the experts are spread over a group, and which member this is.
struct Placement {
  MUSTER_HOST_DEVICE int32_t experts_per_rank() const { return num_experts / num_ranks; }
  MUSTER_HOST_DEVICE int32_t OwnerOf(int64_t expert) const {
    return static_cast<int32_t>(expert) / experts_per_rank();
  }
  MUSTER_HOST_DEVICE bool IsExpert(int64_t id) const { return id >= 0 && id < num_experts; }
  MUSTER_HOST_DEVICE int64_t Padded(int64_t num_rows) const {
    return (num_rows + alignment - 1) / alignment * alignment;
  }
  // Counts are kept in bins: the slots for each expert, then the tokens for each rank, and then, if
  // there are several, the tokens for each host.
  MUSTER_HOST_DEVICE int32_t num_bins() const {
    return BinOfHost(hosts.count > 1 ? hosts.count : 0);
  }
  MUSTER_HOST_DEVICE int32_t BinOfRank(int32_t destination) const {
    return num_experts + destination;
  }
  MUSTER_HOST_DEVICE int32_t BinOfHost(int32_t host) const { return BinOfRank(num_ranks) + host; }

  int32_t num_experts;
  int32_t num_ranks;
  int32_t rank;
  int32_t alignment;
  Hosts hosts;
};

inline constexpr int64_t kSkipSlot = -1;  // The expert id that routes nowhere.

// What can be wrong with a slot: its id, or that its token is past the pair capacity. Such a slot
// routes nowhere.
enum Flaw { kOutOfRange, kRepeated, kCrowdedOut, kNoFlaw };

inline constexpr int32_t kNoBin = -1;

// A slot's three bins, or its place in each. A token is counted for a rank or a host only by the
// first of its slots that go there, which carries it for all of them.
struct Ordinals {
  int32_t expert = kNoBin;
  int32_t rank = kNoBin;
  int32_t host = kNoBin;
};

// One rank's choice of experts.
struct Routes {
  MUSTER_HOST_DEVICE int64_t num_slots() const { return int64_t{num_tokens} * top_k; }
  // Slots number under 2^31, and the narrower division is several times faster.
  MUSTER_HOST_DEVICE int32_t PlaceInToken(int64_t slot) const {
    return static_cast<int32_t>(slot) % top_k;
  }

  MUSTER_HOST_DEVICE Flaw FlawOf(int64_t slot) const {
    const int64_t id = ids.AsInt(slot);
    if (!placement.IsExpert(id)) return id == kSkipSlot ? kNoFlaw : kOutOfRange;
    if (is_crowded_out != nullptr && is_crowded_out[slot]) return kCrowdedOut;
    return distinct && FirstWithin(slot, id, id + 1) != slot ? kRepeated : kNoFlaw;
  }

  // Or kSkipSlot.
  MUSTER_HOST_DEVICE int32_t ExpertOf(int64_t slot) const {
    return static_cast<int32_t>(FlawOf(slot) == kNoFlaw ? ids.AsInt(slot) : kSkipSlot);
  }

  MUSTER_HOST_DEVICE Ordinals BinsOf(int64_t slot) const {
    const int32_t expert = ExpertOf(slot);
    if (expert == kSkipSlot) return {};
    const int32_t owner = placement.OwnerOf(expert);
    if (CarrierOf(slot, owner) != slot) return {expert};
    const int32_t host = placement.hosts.HostOf(owner);
    const bool carries_to_host = placement.hosts.count > 1 && CarrierToHost(slot, host) == slot;
    return {expert, placement.BinOfRank(owner),
            carries_to_host ? placement.BinOfHost(host) : kNoBin};
  }

  // The first slot of the same token that goes to `host`, as `slot` does.
  MUSTER_HOST_DEVICE int64_t CarrierToHost(int64_t slot, int32_t host) const {
    for (int64_t earlier = slot - PlaceInToken(slot); earlier < slot; ++earlier) {
      const int32_t expert = ExpertOf(earlier);
      if (expert != kSkipSlot && placement.hosts.HostOf(placement.OwnerOf(expert)) == host) {
        return earlier;
      }
    }
    return slot;
  }

  // The first slot of the same token that goes to `owner`, as `slot` does.
  MUSTER_HOST_DEVICE int64_t CarrierOf(int64_t slot, int32_t owner) const {
    const int64_t share = placement.experts_per_rank();
    return FirstWithin(slot, owner * share, (owner + 1) * share);
  }

  // The first slot of the same token with an id from `begin` up to `end`, as `slot` has.
  MUSTER_HOST_DEVICE int64_t FirstWithin(int64_t slot, int64_t begin, int64_t end) const {
    for (int64_t earlier = slot - PlaceInToken(slot); earlier < slot; ++earlier) {
      const int64_t id = ids.AsInt(earlier);
      if (id >= begin && id < end) return earlier;
    }
    return slot;
  }

  Placement placement;
  Elements ids;  // [T, K]
  int32_t num_tokens;
  int32_t top_k;
  bool distinct;               // Whether an id may come only once in a token.
  const bool* is_crowded_out;  // [T, K], from CrowdOut. It may be null.
};

// The slots of one rank that have one flaw.
struct FlawedSlots {
  int32_t count;
  int32_t first;
  int64_t id;  // Of the first.
};

// The types and sizes of the weights that a call lends. All zeros if there are none.
struct WeightShapes {
  uint64_t digest;
  char text[56];  // "4096 bf16, 16 fp32", as far as it fits.
};

// What every member learns of a rank's arguments, and so all reach the same verdict on them.
struct Arguments {
  int64_t hidden;
  int64_t top_k;
  DType dtype;
  int32_t job_rank;
  int64_t num_tokens;
  FlawedSlots flawed[kNoFlaw];
};

struct CountHeader {
  CallMark mark;
  Arguments arguments;
  WeightShapes lent;
  char problem[160];  // What the host found wrong with them, or "".
};

// A CountHeader and then int32 bins, for each of one or more ranks.
struct CountTable {
  MUSTER_HOST_DEVICE static size_t BytesPerRank(const Placement& placement) {
    return sizeof(CountHeader) + (placement.num_bins() + size_t{1}) / 2 * sizeof(int64_t);
  }
  MUSTER_HOST_DEVICE CountHeader& header(int32_t source) const {
    return *reinterpret_cast<CountHeader*>(static_cast<char*>(data) + source * bytes_per_rank);
  }
  MUSTER_HOST_DEVICE int32_t* bins(int32_t source) const {
    return reinterpret_cast<int32_t*>(&header(source) + 1);
  }

  void* data;
  size_t bytes_per_rank;
};

// The places of one rank's slots within their bins, in slot order. The GPU numbers each tile of
// slots by itself, and the CPU has no tiles.
struct Numbering {
  static constexpr int kTileSlots = 64;  // 4,096 tokens with top-8 then give every SM a block.

  // For a slot that is in `bin`, once the tiles have been scanned.
  MUSTER_HOST_DEVICE int64_t Of(int64_t slot, int32_t Ordinals::* kind, int32_t bin) const {
    return int64_t{ordinals[slot].*kind} + (num_tiles > 0 ? BinsOf(slot / kTileSlots)[bin] : 0);
  }
  MUSTER_HOST_DEVICE int32_t* BinsOf(int64_t tile) const { return tile_bins + tile * num_bins; }

  Ordinals* ordinals;  // [T, K]
  int32_t* tile_bins;  // [tiles, bins]: each tile's counts. The scan leaves those of all before it.
  int64_t num_tiles;
  int32_t num_bins;
};

// What the tiles add up together.
struct TileTallies {
  struct Flawed {
    int32_t count;
    int32_t first_from_end;  // The distance from the first such slot to the end of the slots.
  };

  Flawed flawed[kNoFlaw];
  int32_t num_finished;
};

// Fills this rank's bins, and numbers the slots. All outputs but the ordinals start as zeros.
struct CountRoutesArgs {
  Routes routes;
  CountHeader header;  // Written to `counts` with the flawed slots filled in.

  CountTable counts;  // Out, for one rank.
  Numbering numbering;
  TileTallies* tallies;
};

// For each slot: whether its token comes after the first `pair_capacity` for another rank.
struct CrowdOut {
  MUSTER_HOST_DEVICE void operator()(int64_t slot) const {
    const Placement& placement = routes.placement;
    const int32_t expert = routes.ExpertOf(slot);
    const int32_t owner = expert == kSkipSlot ? placement.rank : placement.OwnerOf(expert);
    is_crowded_out[slot] =
        owner != placement.rank && numbering.Of(routes.CarrierOf(slot, owner), &Ordinals::rank,
                                                placement.BinOfRank(owner)) >= pair_capacity;
  }

  Routes routes;
  Numbering numbering;
  int32_t pair_capacity;
  bool* is_crowded_out;  // Out [T, K]
};

}  // namespace muster::kernels
