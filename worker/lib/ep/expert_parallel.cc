// The public face of a layer: each call runs at once, or is started for overlap.
#include <muster/expert_parallel.h>

#include "worker/lib/ep/layer.h"
#include "worker/lib/session/overlap.h"

namespace muster {

using internal::Layer;
using internal::Operation;

namespace {

// A call that takes a plan cannot be mistaken for any other.
template <typename... Arguments>
constexpr Retry kRetryFor =
    std::disjunction_v<std::is_same<Arguments, Layer::PlanPointer>...> ? Retry::kAllowed
                                                                       : Retry::kNever;

}  // namespace

struct ExpertParallel::State : std::enable_shared_from_this<State> {
  State(Group group, Layer layer) : group(std::move(group)), layer(std::move(layer)) {}

  template <typename T, typename... Parameters, typename... Arguments>
  Result<T> Run(const CallOptions& call,
                Result<T> (Layer::*method)(const Operation&, Parameters...),
                const Arguments&... arguments) {
    return internal::Collective(group, call, kRetryFor<Arguments...>, [&](const Operation& op) {
      return (layer.*method)(op, arguments...);
    });
  }

  template <typename T, typename... Parameters, typename... Arguments>
  Pending<T> Start(const CallOptions& call,
                   Result<T> (Layer::*method)(const Operation&, Parameters...),
                   const Arguments&... arguments) {
    return internal::Overlap::Start<T>(
        group, call, kRetryFor<Arguments...>, [=, self = shared_from_this()](const Operation& op) {
          const int sms = self->layer.options().overlap_sms;
          return (self->layer.*method)(op.LimitedTo(sms), arguments...);
        });
  }

  Group group;
  Layer layer;
};

Result<ExpertParallel> ExpertParallel::Create(const Group& group,
                                              const ExpertParallelOptions& options) {
  const auto create = [&](const Operation& op) { return Layer::Create(op, options); };
  MUSTER_ASSIGN_OR_RETURN(Layer layer, internal::Collective(group, {}, Retry::kNever, create));
  return ExpertParallel(std::make_shared<State>(group, std::move(layer)));
}

int ExpertParallel::num_local_experts() const {
  return state_->layer.placement().experts_per_rank();
}

int ExpertParallel::spare_experts() const { return state_->layer.options().spare_experts; }

Transport ExpertParallel::transport() const { return state_->layer.transport(); }

int ExpertParallel::first_local_expert() const {
  return state_->group.rank() * num_local_experts();
}

Result<Dispatched> ExpertParallel::Dispatch(TensorView tokens, TensorView expert_ids,
                                            TensorView weights, const CallOptions& call,
                                            const ExpertWeights& lend) const {
  return state_->Run(call, &Layer::Dispatch, tokens, expert_ids, weights, lend);
}

Result<Dispatched> ExpertParallel::Dispatch(TensorView tokens, const Plan& plan, TensorView weights,
                                            const CallOptions& call,
                                            const ExpertWeights& lend) const {
  return state_->Run(call, &Layer::Replay, tokens, plan.state(), weights, lend);
}

Status ExpertParallel::RefuseDispatch(const std::string& problem, const CallOptions& call) const {
  return state_
      ->Run(call, &Layer::Route, TensorView(), TensorView(), TensorView(), ExpertWeights(),
            InvalidArgument(problem))
      .status();
}

Result<Tensor> ExpertParallel::Combine(TensorView rows, const Plan& plan,
                                       std::optional<TensorView> weights,
                                       const CallOptions& call) const {
  return state_->Run(call, &Layer::Combine, rows, plan.state(), weights);
}

Result<DispatchGradients> ExpertParallel::DispatchBackward(
    TensorView row_gradients, const Plan& plan, std::optional<TensorView> weight_gradients,
    const CallOptions& call) const {
  return state_->Run(call, &Layer::DispatchBackward, row_gradients, plan.state(), weight_gradients);
}

Result<CombineGradients> ExpertParallel::CombineBackward(TensorView gradients, TensorView rows,
                                                         const Plan& plan,
                                                         std::optional<TensorView> weights,
                                                         const CallOptions& call) const {
  return state_->Run(call, &Layer::CombineBackward, gradients, rows, plan.state(), weights);
}

Result<std::vector<Tensor>> ExpertParallel::Borrow(const ExpertWeights& own, const Plan& plan,
                                                   const CallOptions& call) const {
  return state_->Run(call, &Layer::Borrow, own, plan.state());
}

Result<std::vector<Tensor>> ExpertParallel::BorrowBackward(const ExpertWeights& gradients,
                                                           const Plan& plan,
                                                           const CallOptions& call) const {
  return state_->Run(call, &Layer::BorrowBackward, gradients, plan.state());
}

Pending<Dispatched> ExpertParallel::StartDispatch(TensorView tokens, TensorView expert_ids,
                                                  TensorView weights, const CallOptions& call,
                                                  const ExpertWeights& lend) const {
  return state_->Start(call, &Layer::Dispatch, tokens, expert_ids, weights, lend);
}

Pending<Dispatched> ExpertParallel::StartDispatch(TensorView tokens, const Plan& plan,
                                                  TensorView weights, const CallOptions& call,
                                                  const ExpertWeights& lend) const {
  return state_->Start(call, &Layer::Replay, tokens, plan.state(), weights, lend);
}

Pending<Tensor> ExpertParallel::StartCombine(TensorView rows, const Plan& plan,
                                             std::optional<TensorView> weights,
                                             const CallOptions& call) const {
  return state_->Start(call, &Layer::Combine, rows, plan.state(), weights);
}

Pending<DispatchGradients> ExpertParallel::StartDispatchBackward(
    TensorView row_gradients, const Plan& plan, std::optional<TensorView> weight_gradients,
    const CallOptions& call) const {
  return state_->Start(call, &Layer::DispatchBackward, row_gradients, plan.state(),
                       weight_gradients);
}

Pending<CombineGradients> ExpertParallel::StartCombineBackward(TensorView gradients,
                                                               TensorView rows, const Plan& plan,
                                                               std::optional<TensorView> weights,
                                                               const CallOptions& call) const {
  return state_->Start(call, &Layer::CombineBackward, gradients, rows, plan.state(), weights);
}

Pending<std::vector<Tensor>> ExpertParallel::StartBorrow(const ExpertWeights& own, const Plan& plan,
                                                         const CallOptions& call) const {
  return state_->Start(call, &Layer::Borrow, own, plan.state());
}

Pending<std::vector<Tensor>> ExpertParallel::StartBorrowBackward(const ExpertWeights& gradients,
                                                                 const Plan& plan,
                                                                 const CallOptions& call) const {
  return state_->Start(call, &Layer::BorrowBackward, gradients, plan.state());
}

}  // namespace muster
