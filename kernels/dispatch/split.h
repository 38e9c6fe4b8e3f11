// Works out, on the host, whose rows each borrower of an expert takes.
#pragma once

#include <span>

#include "common/lending.h"
#include "kernels/dispatch/copies.h"

namespace muster::kernels {

// The same ranks, with blocks in the place of experts.
inline Placement WithSpares(Placement placement, int32_t spare_experts) {
  placement.num_experts += placement.num_ranks * spare_experts;
  return placement;
}

// A rank's own rows stay on it where they can, and else on its host.
//
// The counts of slots that result are exact. The counts of tokens cannot be, because a token
// travels once for all its slots on a rank, and only its sender knows which slots share one. To
// learn that would take a second exchange and a second wait. So they are upper bounds, and a lane
// may have some records that stay empty.
struct SplitRowsArgs {
  Placement placement;
  int32_t spare_experts;
  CountTable counts;  // Every rank's.
  std::span<const Loan> loans;

  CountTable by_block;   // Out: every rank's, for WithSpares. Only the bins are written.
  int32_t* first_share;  // Out [E + 1]. These two are this rank's, for ChooseBlocks.
  Share* shares;         // Out [loans]
};

void SplitRows(const SplitRowsArgs& args);

}  // namespace muster::kernels
