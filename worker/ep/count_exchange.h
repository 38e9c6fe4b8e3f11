#pragma once

#include <muster/expert_parallel.h>

#include "worker/ep/plan.h"

namespace muster::internal {

// The first half of a dispatch: the group exchanges its counts, agrees that everyone's arguments
// are good, and works out where every token goes.
class CountExchange {
 public:
  // Collective. Fails on every rank alike if the options are bad or differ between ranks.
  static Result<CountExchange> Create(const Operation& op, const ExpertParallelOptions& options);

  const kernels::Placement& placement() const { return placement_; }

  // Collective, and waits for the device once.
  Result<DraftPlan> Run(const Operation& op, const TensorView& tokens, const TensorView& expert_ids,
                        const TensorView& weights);

 private:
  // What stays on the device between counting and linking.
  struct Counted {
    Buffer table;  // Every rank's.
    Array<int32_t> expert_ordinal;
    Array<int32_t> rank_ordinal;
  };

  CountExchange(const kernels::Placement& placement, Buffer host_table,
                std::unique_ptr<Event> event)
      : placement_(placement), host_table_(std::move(host_table)), event_(std::move(event)) {}

  kernels::CountTable TableAt(const Buffer& buffer) const;
  Result<Counted> Count(const Operation& op, const kernels::Routes& routes,
                        const kernels::CountHeader& header);
  Status Verdict(const Membership& membership) const;
  int64_t RowsFor(int32_t expert) const;
  PlanState Size(const kernels::Routes& routes, const TensorView& tokens, bool& padded) const;
  Result<DraftPlan> Link(const Operation& op, const kernels::Routes& routes,
                         const TensorView& tokens, const Counted& counted) const;

  kernels::Placement placement_;
  Buffer host_table_;  // Pinned. Holds the latest counts.
  std::unique_ptr<Event> event_;
};

}  // namespace muster::internal
