// The public face of dispatch and combine: it checks arguments and accounts for each op.
#include <muster/expert_parallel.h>

#include "worker/ep/count_exchange.h"
#include "worker/ep/transfer.h"

namespace muster {

using internal::Operation;
using internal::PlanState;

namespace {

// Any empty tensor will do where none is wanted: experts with no rows return all sorts.
Status CheckMatchesPlan(std::string_view name, const TensorView& view, const TensorView& wanted) {
  MUSTER_RETURN_IF_ERROR(internal::CheckView(name, view));
  if (view.size() == 0 && wanted.size() == 0) return {};
  if (view.dtype == wanted.dtype && view.rows == wanted.rows && view.cols == wanted.cols) return {};
  return InvalidArgument(name, " is ", internal::Describe(view), " but its plan needs ",
                         internal::Describe(wanted));
}

Status CheckTokens(std::string_view name, const TensorView& view, const PlanState& plan) {
  if (view.rows != plan.own.num_tokens) {
    return InvalidArgument(name, " has ", Plural(view.rows, "token"), " but its plan was made for ",
                           plan.own.num_tokens);
  }
  return CheckMatchesPlan(name, view, {nullptr, plan.dtype, plan.own.num_tokens, plan.hidden});
}

Status CheckRows(std::string_view name, const TensorView& view, const PlanState& plan) {
  return CheckMatchesPlan(name, view, {nullptr, plan.dtype, plan.num_rows, plan.hidden});
}

// Returns their data, or null if they are absent.
Result<const float*> CheckRowWeights(std::string_view name, const std::optional<TensorView>& view,
                                     const PlanState& plan) {
  if (!view) return static_cast<const float*>(nullptr);
  MUSTER_RETURN_IF_ERROR(CheckMatchesPlan(name, *view, {nullptr, DType::kFloat32, plan.num_rows}));
  return static_cast<const float*>(view->data);
}

// An op's bytes are the rows that it sends to other ranks.
uint64_t BytesToExperts(const PlanState& plan) { return plan.num_sent * plan.row_bytes(); }
uint64_t BytesToTokens(const PlanState& plan) {
  return plan.arrivals.num_tokens * plan.row_bytes();
}

}  // namespace

int64_t Plan::num_tokens() const { return state_ != nullptr ? state_->own.num_tokens : 0; }
int64_t Plan::num_rows() const { return state_ != nullptr ? state_->num_rows : 0; }
const std::vector<int64_t>& Plan::rows_per_expert() const {
  static const std::vector<int64_t> kNone;
  return state_ != nullptr ? state_->rows_per_expert : kNone;
}

struct ExpertParallel::State {
  Result<Operation> OpenFor(const Plan& plan, const CallOptions& call) const {
    if (plan.state_ == nullptr || plan.state_->maker != identity) {
      return InvalidArgument("the plan does not come from this ExpertParallel's Dispatch");
    }
    return Operation::Open(group, call);
  }

  Group group;
  internal::CountExchange counts;
  NameId label;
  std::shared_ptr<const void> identity = std::make_shared<char>();
};

Result<ExpertParallel> ExpertParallel::Create(const Group& group,
                                              const ExpertParallelOptions& options) {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::Open(group, {}));
  MUSTER_ASSIGN_OR_RETURN(auto counts, internal::CountExchange::Create(op, options));
  const NameId label = op.profiler() != nullptr ? op.profiler()->Intern(options.name) : 0;
  return ExpertParallel(std::make_shared<State>(State{group, std::move(counts), label}));
}

int ExpertParallel::num_local_experts() const {
  return state_->counts.placement().experts_per_rank();
}

int ExpertParallel::first_local_expert() const {
  return state_->group.rank() * num_local_experts();
}

Result<Dispatched> ExpertParallel::Dispatch(TensorView tokens, TensorView expert_ids,
                                            TensorView weights, const CallOptions& call) const {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::Open(state_->group, call));
  Region region = op.Begin(Op::kEpDispatch, 0, state_->label);
  MUSTER_ASSIGN_OR_RETURN(const auto draft, state_->counts.Run(op, tokens, expert_ids, weights));
  draft.plan->maker = state_->identity;
  region.SetBytes(BytesToExperts(*draft.plan));
  Result<Dispatched> dispatched = op.AbortIfFailed(internal::DispatchRows(
      op, *draft.plan, tokens.data, static_cast<const float*>(weights.data), &draft));
  if (dispatched.ok()) dispatched->plan = Plan(draft.plan);
  return dispatched;
}

Result<Dispatched> ExpertParallel::Dispatch(TensorView tokens, const Plan& plan, TensorView weights,
                                            const CallOptions& call) const {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, state_->OpenFor(plan, call));
  const PlanState& routing = *plan.state_;
  MUSTER_RETURN_IF_ERROR(CheckTokens("tokens", tokens, routing));
  MUSTER_RETURN_IF_ERROR(
      CheckMatchesPlan("weights", weights, {nullptr, DType::kFloat32, tokens.rows, routing.top_k}));
  const Region region = op.Begin(Op::kEpDispatch, BytesToExperts(routing), state_->label);
  Result<Dispatched> dispatched = op.AbortIfFailed(internal::DispatchRows(
      op, routing, tokens.data, static_cast<const float*>(weights.data), nullptr));
  if (dispatched.ok()) dispatched->plan = plan;
  return dispatched;
}

Result<Tensor> ExpertParallel::Combine(TensorView rows, const Plan& plan,
                                       std::optional<TensorView> weights,
                                       const CallOptions& call) const {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, state_->OpenFor(plan, call));
  const PlanState& routing = *plan.state_;
  MUSTER_RETURN_IF_ERROR(CheckRows("rows", rows, routing));
  MUSTER_ASSIGN_OR_RETURN(const float* scales, CheckRowWeights("weights", weights, routing));
  const Region region = op.Begin(Op::kEpCombine, BytesToTokens(routing), state_->label);
  return op.AbortIfFailed(internal::CombineRows(op, routing, rows.data, scales));
}

Result<DispatchGradients> ExpertParallel::DispatchBackward(
    TensorView row_gradients, const Plan& plan, std::optional<TensorView> weight_gradients,
    const CallOptions& call) const {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, state_->OpenFor(plan, call));
  const PlanState& routing = *plan.state_;
  MUSTER_RETURN_IF_ERROR(CheckRows("row_gradients", row_gradients, routing));
  MUSTER_ASSIGN_OR_RETURN(const float* of_weights,
                          CheckRowWeights("weight_gradients", weight_gradients, routing));
  const Region region = op.Begin(Op::kEpDispatchBackward, BytesToTokens(routing), state_->label);
  return op.AbortIfFailed(internal::ReturnGradients(op, routing, row_gradients.data, of_weights));
}

Result<CombineGradients> ExpertParallel::CombineBackward(TensorView gradients, TensorView rows,
                                                         const Plan& plan,
                                                         std::optional<TensorView> weights,
                                                         const CallOptions& call) const {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, state_->OpenFor(plan, call));
  const PlanState& routing = *plan.state_;
  MUSTER_RETURN_IF_ERROR(CheckTokens("gradients", gradients, routing));
  if (weights) MUSTER_RETURN_IF_ERROR(CheckRows("rows", rows, routing));
  MUSTER_ASSIGN_OR_RETURN(const float* scales, CheckRowWeights("weights", weights, routing));
  const Region region = op.Begin(Op::kEpCombineBackward, BytesToExperts(routing), state_->label);
  return op.AbortIfFailed(
      internal::DispatchCombineGradients(op, routing, gradients.data, rows.data, scales));
}

}  // namespace muster
