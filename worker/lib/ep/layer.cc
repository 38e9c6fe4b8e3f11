#include "worker/lib/ep/layer.h"

#include "worker/lib/session/kept_memory.h"

namespace muster::internal {
namespace {

// Any empty tensor will do where none is wanted: experts with no rows return all sorts.
Status CheckMatchesPlan(std::string_view name, const TensorView& view, const TensorView& wanted) {
  MUSTER_RETURN_IF_ERROR(CheckView(name, view));
  if (view.size() == 0 && wanted.size() == 0) return {};
  if (view.dtype == wanted.dtype && view.rows == wanted.rows && view.cols == wanted.cols) return {};
  return InvalidArgument(name, " is ", Describe(view), " but its plan needs ", Describe(wanted));
}

Status CheckTokens(std::string_view name, const TensorView& view, const PlanState& plan) {
  if (view.rows != plan.num_tokens) {
    return InvalidArgument(name, " has ", Plural(view.rows, "token"), " but its plan was made for ",
                           plan.num_tokens);
  }
  return CheckMatchesPlan(name, view, {nullptr, plan.dtype, plan.num_tokens, plan.hidden});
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

size_t DispatchedRowBytes(const PlanState& plan) {
  if (!plan.fp8) return plan.row_bytes();
  return plan.hidden + kernels::ScalesPerRow(plan.hidden) * sizeof(float);
}

Result<std::vector<Tensor>> Carry(const Operation& op, Region& region,
                                  Result<WeightExchange> exchange) {
  MUSTER_RETURN_IF_ERROR(exchange.status());
  region.SetBytes(exchange->bytes_sent());
  MUSTER_RETURN_IF_ERROR(op.Exchange(exchange->messages().sends, exchange->messages().receives));
  return exchange->Close();
}

// On a GPU, a static layer's peer memory has to be sized before its first call.
Result<GroupTransport> ChooseTransport(const Operation& op, const ExpertParallelOptions& options) {
  const bool cannot_map = options.engine == Engine::kNcclEp ||
                          (op.device().is_async() && IsStatic(options) && !options.shape);
  if (cannot_map && options.transport == Transport::kPeer) {
    return InvalidArgument(options.engine == Engine::kNcclEp
                               ? "engine nccl_ep has a transport of its own"
                               : "on a GPU, transport peer in static mode needs shape");
  }
  return op.group().transport().With(op, cannot_map ? Transport::kNetwork : options.transport);
}

}  // namespace

Result<Layer> Layer::Create(const Operation& op, const ExpertParallelOptions& options) {
  const bool nccl_ep = options.engine == Engine::kNcclEp;
  Status problem = CheckOptions(options, op.spec());
  if (problem.ok() && nccl_ep) problem = CheckNcclEp(op, options);
  const uint64_t number = op.group().NumberNewLayer();
  op.Enter({Call::Kind::kNewLayer, number});
  MUSTER_RETURN_IF_ERROR(Agree(op, Describe(options), problem));

  MUSTER_ASSIGN_OR_RETURN(const GroupTransport transport, ChooseTransport(op, options));
  MUSTER_ASSIGN_OR_RETURN(CountExchange counts,
                          op.AbortIfFailed(CountExchange::Create(op, options, transport)));
  Layer layer(number, options, std::move(counts));
  layer.transport_ = transport.kind();
  MUSTER_ASSIGN_OR_RETURN(layer.engine_, nccl_ep ? NewNcclEpEngine(op, options, layer.counts_)
                                                 : NewMusterEngine(transport));
  if (op.profiler() != nullptr) layer.label_ = op.profiler()->Intern(options.name);
  return layer;
}

Result<Dispatched> Layer::Dispatch(const Operation& op, const TensorView& tokens,
                                   const TensorView& expert_ids, const TensorView& weights,
                                   const ExpertWeights& lend) {
  Status problem = CheckArguments(options_, op.spec().size(), tokens, expert_ids, weights);
  if (problem.ok()) problem = CheckOwnWeights("lend", lend, placement().experts_per_rank());
  return Route(op, tokens, expert_ids, weights, lend, problem);
}

Result<Dispatched> Layer::Route(const Operation& op, const TensorView& tokens,
                                const TensorView& expert_ids, const TensorView& weights,
                                const ExpertWeights& lend, const Status& problem) {
  MUSTER_RETURN_IF_ERROR(CheckMayWait(op));
  Call call = CallOf(Call::Kind::kDispatch);
  if (IsStatic(options_)) {
    MUSTER_RETURN_IF_ERROR(problem);
    MUSTER_RETURN_IF_ERROR(op.group().runtime().faults().TakeIfNeglected());
    call.shape = {tokens.cols, static_cast<int>(expert_ids.cols), tokens.dtype};
  }
  const uint64_t place = op.Enter(call);
  Region region = op.Begin(Op::kEpDispatch, 0, label_);
  MUSTER_ASSIGN_OR_RETURN(Routing routing,
                          counts_.Run(op, tokens, expert_ids, ShapesOf(lend), problem));
  routing.plan.maker = identity_;
  routing.plan.place = place;
  Result<Dispatched> dispatched =
      op.AbortIfFailed(DispatchAndLend(op, region, routing.plan, lend, [&](const Messages& beside) {
        return engine_->Dispatch(op, std::move(routing), tokens.data,
                                 static_cast<const float*>(weights.data), beside);
      }));
  if (dispatched.ok()) dispatched->plan = Plan(KeepForLaterCalls(op, dispatched->plan.state()));
  return dispatched;
}

Result<Dispatched> Layer::Replay(const Operation& op, const TensorView& tokens,
                                 const PlanPointer& plan, const TensorView& weights,
                                 const ExpertWeights& lend) {
  MUSTER_RETURN_IF_ERROR(CheckPlan(plan));
  const KeptMemoryUse use(op, plan);
  if (options_.engine == Engine::kNcclEp) MUSTER_RETURN_IF_ERROR(CheckMayWait(op));
  MUSTER_RETURN_IF_ERROR(CheckTokens("tokens", tokens, *plan));
  MUSTER_RETURN_IF_ERROR(
      CheckMatchesPlan("weights", weights, {nullptr, DType::kFloat32, tokens.rows, plan->top_k}));
  MUSTER_RETURN_IF_ERROR(CheckOwnWeights("lend", lend, plan->lending.share));
  op.Enter(CallOf(Call::Kind::kDispatch, plan->place, lend));
  Region region =
      op.Begin(Op::kEpDispatch, BytesOf(plan->sent.num_moved, DispatchedRowBytes(*plan)), label_);
  Result<Dispatched> dispatched =
      op.AbortIfFailed(DispatchAndLend(op, region, *plan, lend, [&](const Messages& beside) {
        return engine_->Replay(op, *plan, tokens.data, static_cast<const float*>(weights.data),
                               beside);
      }));
  if (dispatched.ok()) dispatched->plan = Plan(plan);
  return dispatched;
}

template <typename Send>
Result<Dispatched> Layer::DispatchAndLend(const Operation& op, Region& region,
                                          const PlanState& plan, const ExpertWeights& lend,
                                          Send send) const {
  MUSTER_ASSIGN_OR_RETURN(WeightExchange exchange, WeightExchange::Out(op, plan.lending, lend));
  region.SetBytes(BytesOf(plan.sent.num_moved, DispatchedRowBytes(plan)) + exchange.bytes_sent());
  MUSTER_ASSIGN_OR_RETURN(Dispatched dispatched, send(exchange.messages()));
  MUSTER_ASSIGN_OR_RETURN(dispatched.borrowed, exchange.Close());
  return dispatched;
}

Result<Tensor> Layer::Combine(const Operation& op, const TensorView& rows, const PlanPointer& plan,
                              const std::optional<TensorView>& weights) {
  MUSTER_RETURN_IF_ERROR(CheckPlan(plan));
  const KeptMemoryUse use(op, plan);
  MUSTER_RETURN_IF_ERROR(CheckRows("rows", rows, *plan));
  MUSTER_ASSIGN_OR_RETURN(const float* factors, CheckRowWeights("weights", weights, *plan));
  op.Enter(CallOf(Call::Kind::kCombine, plan->place));
  const Region region =
      op.Begin(Op::kEpCombine, BytesOf(plan->received.num_moved, plan->row_bytes()), label_);
  return op.AbortIfFailed(engine_->Combine(op, *plan, rows.data, factors));
}

Result<DispatchGradients> Layer::DispatchBackward(
    const Operation& op, const TensorView& row_gradients, const PlanPointer& plan,
    const std::optional<TensorView>& weight_gradients) {
  MUSTER_RETURN_IF_ERROR(CheckPlan(plan));
  const KeptMemoryUse use(op, plan);
  MUSTER_RETURN_IF_ERROR(CheckRows("row_gradients", row_gradients, *plan));
  MUSTER_ASSIGN_OR_RETURN(const float* of_weights,
                          CheckRowWeights("weight_gradients", weight_gradients, *plan));
  op.Enter(CallOf(Call::Kind::kDispatchBackward, plan->place));
  const Region region = op.Begin(Op::kEpDispatchBackward,
                                 BytesOf(plan->received.num_moved, plan->row_bytes()), label_);
  return op.AbortIfFailed(engine_->DispatchBackward(op, *plan, row_gradients.data, of_weights));
}

Result<CombineGradients> Layer::CombineBackward(const Operation& op, const TensorView& gradients,
                                                const TensorView& rows, const PlanPointer& plan,
                                                const std::optional<TensorView>& weights) {
  MUSTER_RETURN_IF_ERROR(CheckPlan(plan));
  const KeptMemoryUse use(op, plan);
  if (options_.engine == Engine::kNcclEp) MUSTER_RETURN_IF_ERROR(CheckMayWait(op));
  MUSTER_RETURN_IF_ERROR(CheckTokens("gradients", gradients, *plan));
  if (weights) MUSTER_RETURN_IF_ERROR(CheckRows("rows", rows, *plan));
  MUSTER_ASSIGN_OR_RETURN(const float* factors, CheckRowWeights("weights", weights, *plan));
  op.Enter(CallOf(Call::Kind::kCombineBackward, plan->place));
  const Region region =
      op.Begin(Op::kEpCombineBackward, BytesOf(plan->sent.num_moved, plan->row_bytes()), label_);
  return op.AbortIfFailed(engine_->CombineBackward(op, *plan, gradients.data, rows.data, factors));
}

Result<std::vector<Tensor>> Layer::Borrow(const Operation& op, const ExpertWeights& own,
                                          const PlanPointer& plan) {
  MUSTER_RETURN_IF_ERROR(CheckPlan(plan));
  MUSTER_RETURN_IF_ERROR(CheckOwnWeights("own", own, plan->lending.share));
  op.Enter(CallOf(Call::Kind::kBorrow, plan->place, own));
  Region region = op.Begin(Op::kEpBorrow, 0, label_);
  return op.AbortIfFailed(Carry(op, region, WeightExchange::Out(op, plan->lending, own)));
}

Result<std::vector<Tensor>> Layer::BorrowBackward(const Operation& op,
                                                  const ExpertWeights& gradients,
                                                  const PlanPointer& plan) {
  MUSTER_RETURN_IF_ERROR(CheckPlan(plan));
  const KeptMemoryUse use(op, plan);
  MUSTER_RETURN_IF_ERROR(CheckLentGradients(gradients, plan->lending, op.spec().rank));
  op.Enter(CallOf(Call::Kind::kBorrowBackward, plan->place, gradients));
  Region region = op.Begin(Op::kEpBorrowBackward, 0, label_);
  return op.AbortIfFailed(Carry(op, region, WeightExchange::Home(op, plan->lending, gradients)));
}

Status Layer::CheckPlan(const PlanPointer& plan) const {
  if (plan != nullptr && plan->maker == identity_) return {};
  return InvalidArgument("the plan does not come from this ExpertParallel's Dispatch");
}

Status Layer::CheckMayWait(const Operation& op) const {
  if (IsStatic(options_) || !op.is_capturing()) return {};
  return FailedPrecondition("in eager mode this call waits for the GPU, so it cannot be captured ",
                            "in a CUDA graph; give the layer max_tokens and capacity");
}

uint64_t Layer::BytesOf(int64_t num_tokens, size_t row_bytes) const {
  // It sends no slabs, and the host does not know what it does send.
  if (options_.engine == Engine::kNcclEp && IsStatic(options_)) return 0;
  return num_tokens * row_bytes;
}

}  // namespace muster::internal
