// Makes libnccl_ep give what Muster's own engine gives. Muster's count exchange has judged the ids
// and chosen what to drop, and Muster's kernels quantise and apply weights. The library only moves
// rows, which it orders as Muster does.
#include "worker/lib/ep/count_exchange.h"
#include "worker/lib/ep/engine.h"
#include "worker/lib/ep/nccl_ep/ep_group.h"

namespace muster::internal {
namespace {

using kernels::Link;
using kernels::TokenData;
constexpr DType kFloat = DType::kFloat32;

struct HandlePlan : PlanState {
  TensorView Tokens(const void* data) const { return {data, dtype, num_tokens, hidden}; }
  TensorView Rows(const void* data) const { return {data, dtype, num_rows, hidden}; }
  kernels::LinkedTokens RowByRow() const { return {row_links.get(), num_rows, 1, hidden, dtype}; }

  EpGroup::Handle handle;
  Array<Link> row_links;  // [S], from kernels::LinkRowsToThemselves.
};

const HandlePlan& AsHandlePlan(const PlanState& plan) {
  return static_cast<const HandlePlan&>(plan);
}

template <typename T>
Result<T> Proved(const Operation& op, const T& outputs) {
  MUSTER_RETURN_IF_ERROR(op.Prove(OutputsOf(outputs)));
  return outputs;
}

Result<Tensor> NewZeros(const Operation& op, DType dtype, int64_t rows, int64_t cols = 1) {
  MUSTER_ASSIGN_OR_RETURN(Tensor zeros, op.NewTensor(dtype, rows, cols));
  MUSTER_RETURN_IF_ERROR(op.Fill(zeros.data(), 0, zeros.size() * SizeOf(dtype)));
  return zeros;
}

// `view` itself if it is aligned for the library, and else a copy.
Result<Tensor> Aligned(const Operation& op, const TensorView& view) {
  if (reinterpret_cast<uintptr_t>(view.data) % 16 == 0) {
    return Tensor{Buffer(Buffer(), const_cast<void*>(view.data)), view.dtype, view.rows, view.cols};
  }
  MUSTER_ASSIGN_OR_RETURN(Tensor copy, op.NewTensor(view.dtype, view.rows, view.cols));
  MUSTER_RETURN_IF_ERROR(op.Copy(copy.data(), view.data, view.size() * SizeOf(view.dtype)));
  return copy;
}

// As Aligned, but with a row at least. A rank relays its node's sums through the buffer that it
// passes to a combine, even if it has no rows itself.
Result<Tensor> ForCombine(const Operation& op, const TensorView& rows) {
  if (rows.data != nullptr && rows.rows > 0) return Aligned(op, rows);
  return NewZeros(op, rows.dtype, std::max<int64_t>(rows.rows, 1), rows.cols);
}

class NcclEpEngine final : public RowEngine {
 public:
  explicit NcclEpEngine(std::shared_ptr<EpGroup> group) : group_(std::move(group)) {}

  Result<Dispatched> Dispatch(const Operation& op, Routing routing, const void* tokens,
                              const float* weights, const Messages& beside) override {
    const auto plan = std::make_shared<HandlePlan>(HandlePlan{std::move(routing.plan)});
    MUSTER_ASSIGN_OR_RETURN(const Tensor ids,
                            op.NewTensor(DType::kInt64, plan->num_tokens, plan->top_k));
    MUSTER_RETURN_IF_ERROR(
        op.ForEach(ids.size(), kernels::KeepRoutedIds{routing.slots, ids.data<int64_t>()}));
    MUSTER_ASSIGN_OR_RETURN(plan->handle, group_->Route(op, ids));
    MUSTER_ASSIGN_OR_RETURN(plan->row_links, op.NewArray<Link>(plan->num_rows));
    MUSTER_RETURN_IF_ERROR(op.ForEach(
        plan->num_rows, kernels::LinkRowsToThemselves{plan->empty_rows, plan->num_blocks() + 1,
                                                      plan->row_links.get()}));
    MUSTER_ASSIGN_OR_RETURN(Dispatched out, Replay(op, *plan, tokens, weights, beside));
    out.plan = Plan(plan);
    return out;
  }

  Result<Dispatched> Replay(const Operation& op, const PlanState& state, const void* tokens,
                            const float* weights, const Messages& /*beside*/) override {
    const HandlePlan& plan = AsHandlePlan(state);
    MUSTER_ASSIGN_OR_RETURN(Dispatched out, NewDispatched(op, plan));
    MUSTER_ASSIGN_OR_RETURN(const Tensor slots,
                            Aligned(op, {weights, kFloat, plan.num_tokens, plan.top_k}));
    Tensor scales;
    MUSTER_ASSIGN_OR_RETURN(const Tensor values, plan.fp8
                                                     ? Quantize(op, plan.Tokens(tokens), scales)
                                                     : Aligned(op, plan.Tokens(tokens)));
    EpGroup::Payload from = {values, slots};
    EpGroup::Payload to = {out.rows, out.weights};
    if (plan.fp8) {
      from.scales = scales;
      to.scales = out.scales;
    }
    MUSTER_RETURN_IF_ERROR(group_->Dispatch(op, plan.handle, NCCL_EP_FWD_PASS, from, to));
    return Proved(op, out);
  }

  // The library only sums, so each weighted row is rounded before it is added.
  Result<Tensor> Combine(const Operation& op, const PlanState& state, const void* rows,
                         const float* weights) override {
    const HandlePlan& plan = AsHandlePlan(state);
    Tensor weighted;
    if (weights != nullptr) {
      MUSTER_ASSIGN_OR_RETURN(weighted, op.NewTensor(plan.dtype, plan.num_rows, plan.hidden));
      MUSTER_RETURN_IF_ERROR(op.kernels().ReduceRows({plan.RowByRow(),
                                                      rows,
                                                      weights,
                                                      {},
                                                      TokenData::In(weighted.data()),
                                                      /*skip_unlinked=*/true},
                                                     op.limited()));
      rows = weighted.data();
    }
    MUSTER_ASSIGN_OR_RETURN(const Tensor from, ForCombine(op, plan.Rows(rows)));
    MUSTER_ASSIGN_OR_RETURN(Tensor out, op.NewTensor(plan.dtype, plan.num_tokens, plan.hidden));
    MUSTER_RETURN_IF_ERROR(group_->Combine(op, plan.handle, NCCL_EP_FWD_PASS, {from}, {out}));
    return Proved(op, out);
  }

  Result<DispatchGradients> DispatchBackward(const Operation& op, const PlanState& state,
                                             const void* row_gradients,
                                             const float* weight_gradients) override {
    const HandlePlan& plan = AsHandlePlan(state);
    MUSTER_ASSIGN_OR_RETURN(const Tensor rows, ForCombine(op, plan.Rows(row_gradients)));
    MUSTER_ASSIGN_OR_RETURN(const Tensor weights,
                            ForCombine(op, {weight_gradients, kFloat, plan.num_rows}));
    DispatchGradients out;
    MUSTER_ASSIGN_OR_RETURN(out.tokens, op.NewTensor(plan.dtype, plan.num_tokens, plan.hidden));
    MUSTER_ASSIGN_OR_RETURN(out.weights, op.NewTensor(kFloat, plan.num_tokens, plan.top_k));
    MUSTER_RETURN_IF_ERROR(group_->Combine(op, plan.handle, NCCL_EP_BWD_PASS, {rows, weights},
                                           {out.tokens, out.weights}));
    return Proved(op, out);
  }

  Result<CombineGradients> CombineBackward(const Operation& op, const PlanState& state,
                                           const void* gradients, const void* rows,
                                           const float* weights) override {
    const HandlePlan& plan = AsHandlePlan(state);
    MUSTER_ASSIGN_OR_RETURN(CombineGradients out,
                            NewCombineGradients(op, plan, weights != nullptr));
    MUSTER_ASSIGN_OR_RETURN(const Tensor from, Aligned(op, plan.Tokens(gradients)));
    MUSTER_ASSIGN_OR_RETURN(
        const Tensor arrived,
        weights != nullptr ? op.NewTensor(plan.dtype, plan.num_rows, plan.hidden) : out.rows);
    MUSTER_RETURN_IF_ERROR(group_->Dispatch(op, plan.handle, NCCL_EP_BWD_PASS, {from}, {arrived}));
    if (weights == nullptr) return Proved(op, out);

    kernels::ExpandWeightedArgs weighted = {
        {plan.RowByRow(), TokenData::In(arrived.data()), out.rows.data()},
        rows,
        weights,
        out.weights.data<float>()};
    MUSTER_ASSIGN_OR_RETURN(const Buffer workspace,
                            op.NewBuffer(op.kernels().DotWorkspaceBytes(weighted)));
    weighted.workspace = workspace.get();
    MUSTER_RETURN_IF_ERROR(op.kernels().ExpandWeighted(weighted, op.limited()));
    return Proved(op, out);
  }

 private:
  static Result<Tensor> Quantize(const Operation& op, const TensorView& tokens, Tensor& scales) {
    MUSTER_ASSIGN_OR_RETURN(Tensor out, op.NewTensor(DType::kFloat8E4M3, tokens.rows, tokens.cols));
    MUSTER_ASSIGN_OR_RETURN(scales,
                            op.NewTensor(kFloat, tokens.rows, kernels::ScalesPerRow(tokens.cols)));
    MUSTER_ASSIGN_OR_RETURN(const Array<Link> links, op.NewArray<Link>(tokens.rows));
    MUSTER_RETURN_IF_ERROR(
        op.ForEach(tokens.rows, kernels::LinkRowsToThemselves{nullptr, 0, links.get()}));
    const kernels::LinkedTokens linked = {links.get(), tokens.rows, 1, tokens.cols, tokens.dtype};
    MUSTER_RETURN_IF_ERROR(op.kernels().QuantizeRows(
        {{linked, TokenData::In(tokens.data), out.data()}, scales.data<float>()}, op.limited()));
    return out;
  }

  std::shared_ptr<EpGroup> group_;
};

// The library compiles each kernel at its first use. That must not fall in a step or a capture, so
// every call is made once now, with no tokens.
Status WarmUp(const Operation& op, const TokenShape& shape, CountExchange& counts,
              RowEngine& engine) {
  MUSTER_ASSIGN_OR_RETURN(Routing routing,
                          counts.Run(op, {nullptr, shape.dtype, 0, shape.hidden},
                                     {nullptr, DType::kInt64, 0, shape.top_k}, {}, {}));
  MUSTER_ASSIGN_OR_RETURN(const Dispatched sent,
                          engine.Dispatch(op, std::move(routing), nullptr, nullptr, {}));
  const PlanState& plan = *sent.plan.state();
  MUSTER_RETURN_IF_ERROR(engine.Combine(op, plan, nullptr, nullptr).status());
  MUSTER_RETURN_IF_ERROR(engine.CombineBackward(op, plan, nullptr, nullptr, nullptr).status());
  MUSTER_RETURN_IF_ERROR(engine.DispatchBackward(op, plan, nullptr, nullptr).status());
  return Agree(op, "", {});
}

}  // namespace

Result<std::unique_ptr<RowEngine>> NewNcclEpEngine(const Operation& op,
                                                   const ExpertParallelOptions& options,
                                                   CountExchange& counts) {
  std::shared_ptr<void>& shared = op.group().shared(Describe(options));
  const bool is_new = shared == nullptr;
  if (is_new) {
    MUSTER_ASSIGN_OR_RETURN(shared, EpGroup::Create(op, options));
  }
  std::unique_ptr<RowEngine> engine =
      std::make_unique<NcclEpEngine>(std::static_pointer_cast<EpGroup>(shared));
  if (is_new) {
    MUSTER_RETURN_IF_ERROR(
        op.AbortIfFailed(WarmUp(op, options.shape.value_or(TokenShape()), counts, *engine)));
  }
  return engine;
}

}  // namespace muster::internal
