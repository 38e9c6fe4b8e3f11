#pragma once

#include "worker/lib/ep/plan.h"

namespace muster::internal {

// Moves rows along a plan of its own making. Each method is collective, trusts its arguments, and
// ends with Operation::Prove.
class RowEngine {
 public:
  virtual ~RowEngine() = default;

  // Here and in Replay, `beside` travels at the same time as the rows. Only loans give any.
  virtual Result<Dispatched> Dispatch(const Operation& op, Routing routing, const void* tokens,
                                      const float* weights, const Messages& beside) = 0;
  // Leaves Dispatched::plan unset.
  virtual Result<Dispatched> Replay(const Operation& op, const PlanState& plan, const void* tokens,
                                    const float* weights, const Messages& beside) = 0;
  // `weights` may be null.
  virtual Result<Tensor> Combine(const Operation& op, const PlanState& plan, const void* rows,
                                 const float* weights) = 0;
  // `weight_gradients` may be null, for zeros.
  virtual Result<DispatchGradients> DispatchBackward(const Operation& op, const PlanState& plan,
                                                     const void* row_gradients,
                                                     const float* weight_gradients) = 0;
  // With null `weights`, `rows` is not read and there are no weight gradients.
  virtual Result<CombineGradients> CombineBackward(const Operation& op, const PlanState& plan,
                                                   const void* gradients, const void* rows,
                                                   const float* weights) = 0;
};

std::unique_ptr<RowEngine> NewMusterEngine(const GroupTransport& transport);

class CountExchange;

// Why this rank cannot use libnccl_ep for these options, if it cannot. Not collective.
Status CheckNcclEp(const Operation& op, const ExpertParallelOptions& options);
// Collective, once CheckNcclEp has passed on every rank.
Result<std::unique_ptr<RowEngine>> NewNcclEpEngine(const Operation& op,
                                                   const ExpertParallelOptions& options,
                                                   CountExchange& counts);

}  // namespace muster::internal
