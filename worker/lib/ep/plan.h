#pragma once

#include <vector>

#include <muster/expert_parallel.h>

#include "common/lending.h"
#include "worker/lib/session/operation.h"

namespace muster::internal {

// Both sides of one exchange.
struct Messages {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};

// Which experts one dispatch has lent, in the whole group.
struct Lending {
  std::span<const Loan> MadeBy(int32_t owner) const {
    return std::ranges::equal_range(loans, owner, {},
                                    [this](const Loan& loan) { return loan.expert / share; });
  }

  int32_t share = 0;  // The experts that each rank owns.
  int32_t spare_experts = 0;
  std::vector<Loan> loans;

  Buffer memory;  // If there are loans.
  // [share, most_borrowers]: for each of this rank's experts, its places among the rank's loans.
  const kernels::Link* returns = nullptr;
  int32_t most_borrowers = 0;
};

// The routing of one dispatch. An engine may derive its own kind from it.
struct PlanState {
  // This rank's lanes, in one of a dispatch's two directions.
  struct Side {
    std::vector<kernels::Lane> lanes;  // By peer. In static mode on a GPU, their counts are 0.
    kernels::Lane* on_device = nullptr;
    int64_t num_moved = 0;  // Records, as far as the host knows. A message carries all its room.
  };

  int64_t row_bytes() const { return hidden * static_cast<int64_t>(SizeOf(dtype)); }
  // Those that it routes to. Unless something is lent, the spare slots are not among them.
  int32_t num_blocks() const {
    return lending.share + (lending.loans.empty() ? 0 : lending.spare_experts);
  }

  std::shared_ptr<const void> maker;  // Identifies the layer.
  uint64_t place = 0;                 // Of its dispatch, among the group's calls.
  int64_t num_tokens = 0;
  int32_t top_k = 0;
  int64_t hidden = 0;
  DType dtype = DType::kFloat32;
  bool fp8 = false;

  int64_t num_rows = 0;
  std::vector<int64_t> rows_per_expert;  // In eager mode.
  Tensor device_rows_per_expert;
  std::vector<int64_t> experts;
  std::vector<int64_t> lent;
  Lending lending;
  Tensor num_dropped;  // In static mode: a kernels::Dropped.

  Buffer memory;                            // Of all that the pointers here lead to.
  kernels::RowRange* empty_rows = nullptr;  // Each block's padding, then the unused rows.
  int64_t max_padding = 0;                  // The most rows that each of those can be.
  int64_t max_unused = 0;

  Side sent;
  Side received;
  size_t peer_lane_bytes = 0;  // Enough for any call, and any lane inside this host.

  // For Muster's own engine, which fills them in during the first dispatch.
  kernels::LinkSet own = {};
  kernels::LinkSet relayed = {};  // The tokens that come from other hosts.
  kernels::LinkSet arrived = {};  // Those that come from inside this one.
};

// What the count exchange hands to an engine.
struct Routing {
  PlanState plan;
  kernels::SlotRows slots;  // Points into the next two.
  Buffer scratch;
  Array<int32_t> blocks;  // What stands for the ids, if there are loans.
};

inline std::array<Tensor, 3> OutputsOf(const Tensor& tokens) { return {tokens}; }
inline std::array<Tensor, 3> OutputsOf(const Dispatched& out) {
  return {out.rows, out.weights, out.scales};
}
inline std::array<Tensor, 3> OutputsOf(const DispatchGradients& out) {
  return {out.tokens, out.weights};
}
inline std::array<Tensor, 3> OutputsOf(const CombineGradients& out) {
  return {out.rows, out.weights};
}

// A call's outputs with a row for each of the plan's. Only their empty rows are filled in.
Result<Dispatched> NewDispatched(const Operation& op, const PlanState& plan);
Result<CombineGradients> NewCombineGradients(const Operation& op, const PlanState& plan,
                                             bool weighted);

}  // namespace muster::internal
