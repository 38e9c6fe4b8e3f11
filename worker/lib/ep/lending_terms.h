#pragma once

#include <muster/expert_parallel.h>

#include "common/lending.h"
#include "worker/lib/session/operation.h"

namespace muster::internal {

// A row takes 6 operations for each of an expert's weights, forward and backward. A loan moves each
// weight out and its gradient back, and what has come back is added to the gradients of all of a
// rank's experts. docs/balancing.md has the rates behind these figures.
struct LendingCosts {
  LoanCost loan;
  int64_t for_each_own_expert;
};
inline constexpr LendingCosts kCostsOnCpu = {{48, 96}, 12};
inline constexpr LendingCosts kCostsOnGpu = {{1024, 8192}, 256};

// The terms on which a layer lends. They point into its group's transport.
inline LendingTerms LendingTermsOf(const Operation& op, const ExpertParallelOptions& options) {
  LendingCosts costs = op.device().is_async() ? kCostsOnGpu : kCostsOnCpu;
  if (options.loan_cost) costs = {*options.loan_cost, 0};
  return {op.group().transport().hosts().host_of(),
          options.spare_experts,
          options.alignment,
          costs.loan.inside_host,
          costs.loan.between_hosts,
          costs.for_each_own_expert * (options.num_experts / op.spec().size())};
}

}  // namespace muster::internal
