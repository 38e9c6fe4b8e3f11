// The counts that the ranks of an expert-parallel group exchange before any token moves.
//
// A slot is one of a token's K choices: slot t * K + k is choice k of token t.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/scalar.h"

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
  // Counts are kept in bins: first the slots for each expert, then the tokens for each rank.
  MUSTER_HOST_DEVICE int32_t num_bins() const { return num_experts + num_ranks; }
  MUSTER_HOST_DEVICE int32_t BinOfRank(int32_t destination) const {
    return num_experts + destination;
  }

  int32_t num_experts;
  int32_t num_ranks;
  int32_t rank;
  int32_t alignment;
};

inline constexpr int64_t kSkipSlot = -1;  // The expert id that routes nowhere.

// One rank's choice of experts.
struct Routes {
  MUSTER_HOST_DEVICE int64_t num_slots() const { return int64_t{num_tokens} * top_k; }

  // The first slot of the same token that goes to the same rank as `slot`, which is routed. That
  // slot takes the token across the wire for all of them.
  MUSTER_HOST_DEVICE int64_t CarrierOf(int64_t slot) const {
    const int32_t owner = placement.OwnerOf(ids.AsInt(slot));
    for (int64_t earlier = slot - slot % top_k; earlier < slot; ++earlier) {
      const int64_t id = ids.AsInt(earlier);
      if (placement.IsExpert(id) && placement.OwnerOf(id) == owner) return earlier;
    }
    return slot;
  }

  Placement placement;
  Elements ids;  // [T, K]
  int32_t num_tokens;
  int32_t top_k;
};

// Precedes a rank's bins, so that every member reaches the same verdict on everyone's arguments.
struct CountHeader {
  int64_t hidden;
  int64_t top_k;
  DType dtype;
  int32_t bad_slot;  // The first slot whose id is out of range, or -1.
  int64_t bad_id;
  char problem[160];  // What the host found wrong with its arguments, or "".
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

// Fills this rank's bins, and numbers the slots within each bin in slot order.
struct CountRoutesArgs {
  Routes routes;
  CountHeader header;  // Written to `counts` with bad_slot and bad_id filled in.
  void* workspace;     // Kernels::CountWorkspaceBytes() bytes.

  CountTable counts;        // Out, for one rank.
  int32_t* expert_ordinal;  // Out [T, K]: earlier slots for the same expert. For routed slots.
  int32_t* rank_ordinal;    // Out [T, K]: earlier tokens for the same rank. For carrier slots.
};

}  // namespace muster::kernels
