#pragma once

#include "worker/lib/ep/count_exchange.h"
#include "worker/lib/ep/engine.h"
#include "worker/lib/ep/weight_exchange.h"

namespace muster::internal {

// What an ExpertParallel does, on whichever stream or thread it is given: it checks arguments,
// accounts for each op, and has the count exchange and an engine carry it out.
class Layer {
 public:
  using PlanPointer = std::shared_ptr<const PlanState>;

  static Result<Layer> Create(const Operation& op, const ExpertParallelOptions& options);

  const kernels::Placement& placement() const { return counts_.placement(); }
  const ExpertParallelOptions& options() const { return options_; }
  Transport transport() const { return transport_; }

  Result<Dispatched> Dispatch(const Operation& op, const TensorView& tokens,
                              const TensorView& expert_ids, const TensorView& weights,
                              const ExpertWeights& lend);
  // Dispatch, once `problem` says what is wrong with its arguments.
  Result<Dispatched> Route(const Operation& op, const TensorView& tokens,
                           const TensorView& expert_ids, const TensorView& weights,
                           const ExpertWeights& lend, const Status& problem);
  Result<Dispatched> Replay(const Operation& op, const TensorView& tokens, const PlanPointer& plan,
                            const TensorView& weights, const ExpertWeights& lend);
  Result<Tensor> Combine(const Operation& op, const TensorView& rows, const PlanPointer& plan,
                         const std::optional<TensorView>& weights);
  Result<DispatchGradients> DispatchBackward(const Operation& op, const TensorView& row_gradients,
                                             const PlanPointer& plan,
                                             const std::optional<TensorView>& weight_gradients);
  Result<CombineGradients> CombineBackward(const Operation& op, const TensorView& gradients,
                                           const TensorView& rows, const PlanPointer& plan,
                                           const std::optional<TensorView>& weights);
  Result<std::vector<Tensor>> Borrow(const Operation& op, const ExpertWeights& own,
                                     const PlanPointer& plan);
  Result<std::vector<Tensor>> BorrowBackward(const Operation& op, const ExpertWeights& gradients,
                                             const PlanPointer& plan);

 private:
  Layer(uint64_t number, ExpertParallelOptions options, CountExchange counts)
      : number_(number), options_(std::move(options)), counts_(std::move(counts)) {}

  Call CallOf(Call::Kind kind, uint64_t origin = 0, const ExpertWeights& lent = {}) const {
    return {kind, number_, Name::From(options_.name), origin, {}, {}, 0, ShapesOf(lent)};
  }
  Status CheckPlan(const PlanPointer& plan) const;
  // Whether a call that has to wait for the device may be made now.
  Status CheckMayWait(const Operation& op) const;
  // Runs a dispatch, which `send` makes, with the weights that it lends.
  template <typename Send>
  Result<Dispatched> DispatchAndLend(const Operation& op, Region& region, const PlanState& plan,
                                     const ExpertWeights& lend, Send send) const;
  // An op's bytes are the rows and weights that it sends to other ranks.
  uint64_t BytesOf(int64_t num_tokens, size_t row_bytes) const;

  uint64_t number_;  // Among the group's layers.
  ExpertParallelOptions options_;
  CountExchange counts_;
  std::unique_ptr<RowEngine> engine_;
  Transport transport_ = Transport::kNetwork;
  NameId label_ = 0;
  std::shared_ptr<const void> identity_ = std::make_shared<char>();
};

}  // namespace muster::internal
