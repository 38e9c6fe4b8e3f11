// What a dispatch does besides once experts are lent. Each functor handles one index, on any
// device.
//
// A rank then has a block of rows for each of its experts and each of its spare slots. Ids are
// mapped to blocks, and from there on the blocks are routed as if they were experts.
#pragma once

#include <cstdint>

#include "kernels/dispatch/links.h"

namespace muster::kernels {

// A run of this rank's slots for one expert, which goes to a borrower.
struct Share {
  int32_t end;  // Among those slots. It begins where the expert's share before it ends.
  int32_t block;
};

// For each slot: the block that it goes to. What no share takes stays with the expert's owner.
struct ChooseBlocks {
  MUSTER_HOST_DEVICE void operator()(int64_t slot) const {
    const int32_t expert = routes.ExpertOf(slot);
    blocks[slot] = expert == kSkipSlot ? expert : BlockOf(slot, expert);
  }

  MUSTER_HOST_DEVICE int32_t BlockOf(int64_t slot, int32_t expert) const {
    for (int32_t i = first_share[expert]; i < first_share[expert + 1]; ++i) {
      if (numbering.Of(slot, &Ordinals::expert, expert) < shares[i].end) return shares[i].block;
    }
    return expert + routes.placement.OwnerOf(expert) * spare_experts;
  }

  Routes routes;
  Numbering numbering;
  int32_t spare_experts;
  const int32_t* first_share;  // [E + 1]
  const Share* shares;
  int32_t* blocks;  // Out [T, K]
};

// For each record of the sent side: marks it as carrying nothing, before the links fill those that
// do. See SplitRows for why some stay empty.
struct EmptyRecords {
  MUSTER_HOST_DEVICE void operator()(int64_t record) const {
    Destination* slots = ends.As<Destination>(ends.FindRecord(record, num_ranks));
    for (int32_t k = 0; k < top_k; ++k) slots[k].owner = -1;
  }

  Wire ends;  // Out
  int32_t num_ranks;
  int32_t top_k;
};

// For each mark of an exchange of weights: writes the first, which is sent with each loan, and
// clears those that are to arrive.
struct StampLoans {
  MUSTER_HOST_DEVICE void operator()(int64_t i) const { marks[i] = i == 0 ? own : CallMark{}; }

  CallMark own;
  CallMark* marks;
};

// Once: raises the flag unless all of those marks are of this call.
struct CheckLoans {
  MUSTER_HOST_DEVICE void operator()(int64_t /*once*/) const {
    for (int64_t i = 0; i < num_marks; ++i) {
      if (!proof.Check(marks[i])) return;
    }
  }

  CallProof proof;
  const CallMark* marks;
  int64_t num_marks;
};

}  // namespace muster::kernels
