#pragma once

#include <optional>
#include <span>

#include <muster/expert_parallel.h>

#include "common/lending.h"
#include "worker/lib/session/load_table.h"
#include "worker/lib/session/operation.h"

namespace muster::internal {

// Counts one layer's load, for `muster experts`. It neither waits nor allocates on the device.
class LoadMeter {
 public:
  LoadMeter(const Operation& op, const ExpertParallelOptions& options);

  // For an eager dispatch, with the rows that the whole group has routed to each expert.
  void Add(const Operation& op, std::span<const int64_t> rows_per_expert,
           std::span<const Loan> loans) const;
  // Where a static dispatch's kernel adds its load.
  kernels::LoadTotals OnDevice(const Operation& op) const;

 private:
  using Counters = DispatchCounters<std::atomic<uint64_t>>;

  // Plans loans that are never made, for a dispatch that stands for `weight` of them.
  void TrySpareExperts(std::span<const int64_t> rows_per_expert, uint64_t weight,
                       Counters& counters) const;

  std::optional<LoadTable::Place> place_;  // If the worker's table has room.
  LendingTerms terms_;
  bool could_lend_;  // It has no spare experts, but nothing else stands in their way.
};

}  // namespace muster::internal
