#pragma once

#include <vector>

#include "worker/session/operation.h"

namespace muster::internal {

// Tokens, and where their slots lead on this rank.
struct LinkSet {
  int64_t num_tokens = 0;
  Array<kernels::Link> by_slot;   // [N, K]
  Array<kernels::Link> by_token;  // [N, K], from kernels::OrderLinks.
};

struct PlanState {
  kernels::LinkedTokens Linked(const LinkSet& links) const {
    return {links.by_token.get(), links.num_tokens, top_k, hidden, dtype};
  }
  size_t row_bytes() const { return hidden * SizeOf(dtype); }

  std::shared_ptr<const void> maker;  // Identifies the ExpertParallel.
  int32_t top_k = 0;
  int64_t hidden = 0;
  DType dtype = DType::kFloat32;

  std::vector<int64_t> rows_per_expert;
  int64_t num_rows = 0;
  Array<kernels::RowRange> padding;  // For each local expert. Null if there is none at all.

  // Tokens for each rank, with 0 for this one: local tokens never touch the communicator.
  std::vector<int64_t> sent_to;
  std::vector<int64_t> received_from;
  int64_t num_sent = 0;

  LinkSet own;       // This rank's tokens.
  LinkSet arrivals;  // The tokens from other ranks, by rank.
};

// A plan whose arrivals have no links yet. Those come with the first tokens.
struct DraftPlan {
  std::shared_ptr<PlanState> plan;
  Array<kernels::Link> remote_links;  // [num_sent, K]: what the other ranks need from this one.
};

}  // namespace muster::internal
