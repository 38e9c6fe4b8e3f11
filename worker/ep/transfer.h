// Moves rows along a plan. Each function is collective, trusts its arguments, and never waits for
// the device. A token crosses the wire once for each rank that it visits, however many experts it
// has there: it is expanded after it arrives, and summed before it returns.
#pragma once

#include <muster/expert_parallel.h>

#include "worker/ep/plan.h"

namespace muster::internal {

// Leaves Dispatched::plan unset. The first dispatch of a plan passes its draft, and completes it.
Result<Dispatched> DispatchRows(const Operation& op, const PlanState& plan, const void* tokens,
                                const float* weights, const DraftPlan* draft);

// `weights` may be null.
Result<Tensor> CombineRows(const Operation& op, const PlanState& plan, const void* rows,
                           const float* weights);

// `weight_gradients` may be null, for zeros.
Result<DispatchGradients> ReturnGradients(const Operation& op, const PlanState& plan,
                                          const void* row_gradients, const float* weight_gradients);

// With null `weights`, `rows` is not read and there are no weight gradients.
Result<CombineGradients> DispatchCombineGradients(const Operation& op, const PlanState& plan,
                                                  const void* gradients, const void* rows,
                                                  const float* weights);

}  // namespace muster::internal
