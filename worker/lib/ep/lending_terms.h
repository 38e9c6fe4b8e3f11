#pragma once

#include <muster/expert_parallel.h>

#include "common/lending.h"
#include "worker/lib/session/operation.h"

namespace muster::internal {

// A row takes 6 operations for each of an expert's weights, forward and backward, and a loan moves
// each weight out and its gradient back. docs/balancing.md has the rates behind these figures.
inline constexpr LoanCost kDefaultLoanCostOnCpu = {64, 128};
inline constexpr LoanCost kDefaultLoanCostOnGpu = {1024, 8192};

// The terms on which a layer lends. They point into its group's transport.
inline LendingTerms LendingTermsOf(const Operation& op, const ExpertParallelOptions& options) {
  const LoanCost cost = options.loan_cost.value_or(op.device().is_async() ? kDefaultLoanCostOnGpu
                                                                          : kDefaultLoanCostOnCpu);
  return {op.group().transport().hosts().host_of(), options.spare_experts, options.alignment,
          cost.inside_host, cost.between_hosts};
}

}  // namespace muster::internal
