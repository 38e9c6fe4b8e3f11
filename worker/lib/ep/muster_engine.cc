// Muster's own engine, which never waits for the device. A token crosses to another host once, and
// reaches each rank once, however many experts it has there. It is expanded after each hop, and
// summed before each hop back.
//
// So a rank handles three sets of tokens, with the same kernels: its own, those that it relays for
// other hosts, and those that arrive from inside its host.
#include "worker/lib/ep/crossing.h"
#include "worker/lib/ep/engine.h"

namespace muster::internal {
namespace {

using kernels::LinkSet;
using kernels::TokenData;

// One call on a plan.
class Mover {
 public:
  static Result<Mover> Open(const Operation& op, const GroupTransport& transport,
                            const PlanState& plan, Direction direction, RecordLayout layout) {
    MUSTER_ASSIGN_OR_RETURN(Crossing crossing,
                            Crossing::Open(op, transport, plan, direction, layout.bytes));
    return Mover{op, plan, layout, std::move(crossing)};
  }

  // Calls `pass_on` for each set of tokens, once it is here.
  template <typename PassOn>
  Status ToExperts(PassOn pass_on) {
    MUSTER_RETURN_IF_ERROR(pass_on(plan.own));
    MUSTER_RETURN_IF_ERROR(crossing.Cross(Hop::kBetweenHosts));
    MUSTER_RETURN_IF_ERROR(pass_on(plan.relayed));
    MUSTER_RETURN_IF_ERROR(crossing.Cross(Hop::kInsideHost));
    return pass_on(plan.arrived);
  }

  // Calls `sum` for each set of tokens, once all its terms are here.
  template <typename Sum>
  Status ToTokens(Sum sum) {
    MUSTER_RETURN_IF_ERROR(sum(plan.arrived));
    MUSTER_RETURN_IF_ERROR(crossing.Cross(Hop::kInsideHost));
    MUSTER_RETURN_IF_ERROR(sum(plan.relayed));
    MUSTER_RETURN_IF_ERROR(crossing.Cross(Hop::kBetweenHosts));
    return sum(plan.own);
  }

  bool IsOwn(const LinkSet& set) const { return &set == &plan.own; }

  // The own tokens have it in `array`, and the others at `offset` in their records.
  TokenData DataOf(const LinkSet& set, const void* array, int64_t offset = 0) const {
    if (IsOwn(set)) return TokenData::In(array);
    return {nullptr, set.origins, crossing.received().Part(offset)};
  }

  kernels::LinkedTokens Linked(const LinkSet& set) const {
    return {set.by_token, set.num_tokens, plan.top_k, plan.hidden, plan.dtype};
  }

  // Copies one part of each token into `rows`, and into the same part of the next records.
  kernels::ExpandRowsArgs Expansion(const LinkSet& set, const void* own, const Tensor& rows,
                                    int64_t offset = 0) const {
    return {{set.by_token, set.num_tokens, plan.top_k, rows.cols, rows.dtype},
            DataOf(set, own, offset),
            rows.data(),
            crossing.sent().Part(offset)};
  }

  Status ExpandTokens(const LinkSet& set, const void* tokens, const Dispatched& out) const {
    const kernels::Kernels& kernels = op.kernels();
    if (plan.fp8 && IsOwn(set)) {
      return kernels.QuantizeRows(
          {{Linked(set), TokenData::In(tokens), out.rows.data(), crossing.sent()},
           out.scales.data<float>(),
           layout.scales_at},
          op.limited());
    }
    MUSTER_RETURN_IF_ERROR(kernels.ExpandRows(Expansion(set, tokens, out.rows), op.limited()));
    if (!plan.fp8) return {};
    return kernels.ExpandRows(Expansion(set, nullptr, out.scales, layout.scales_at), op.limited());
  }

  // For a plan's first dispatch. It moves the weights too.
  Status Link(const LinkSet& set, const Routing& routing, const float* weights,
              const Dispatched& out) {
    const kernels::Linker linker = {set,
                                    plan.top_k,
                                    op.spec().rank,
                                    plan.num_rows,
                                    out.weights.data<float>(),
                                    crossing.sent().Part(layout.weights_at),
                                    crossing.sent().Part(layout.destinations_at)};
    if (IsOwn(set)) {
      if (!plan.lending.loans.empty()) {
        MUSTER_RETURN_IF_ERROR(op.ForEach(
            plan.sent.num_moved, kernels::EmptyRecords{linker.ends, op.spec().size(), plan.top_k}));
      }
      const kernels::LinkOwnTokens link = {linker, routing.slots, weights,
                                           crossing.TakeFirstStamp()};
      return op.ForEach(std::max<int64_t>(set.num_tokens, link.stamp.num_peers), link);
    }
    const bool is_inside = &set == &plan.arrived;
    return op.ForEach(set.num_tokens,
                      kernels::AdoptTokens{linker, routing.slots.routes.placement, is_inside,
                                           is_inside ? plan.relayed.num_tokens : 0,
                                           crossing.received().Part(layout.weights_at),
                                           crossing.received().Part(layout.destinations_at)});
  }

  Status ScatterWeights(const LinkSet& set, const float* weights, const Dispatched& out) const {
    return op.ForEach(set.num_tokens * plan.top_k,
                      kernels::ScatterWeights{
                          set.by_slot, plan.top_k, DataOf(set, weights, layout.weights_at),
                          out.weights.data<float>(), crossing.sent().Part(layout.weights_at)});
  }

  Status GatherWeights(const LinkSet& set, const float* of_rows, const Tensor& out) const {
    return op.ForEach(set.num_tokens * plan.top_k,
                      kernels::GatherWeights{set.by_slot, plan.top_k, of_rows,
                                             crossing.sent().Part(layout.weights_at),
                                             DataOf(set, out.data(), layout.weights_at)});
  }

  Status Reduce(const LinkSet& set, const void* rows, const float* weights,
                const Tensor& out) const {
    return op.kernels().ReduceRows({Linked(set), rows, weights, crossing.sent(),
                                    DataOf(set, out.data()), /*skip_unlinked=*/!IsOwn(set)},
                                   op.limited());
  }

  const Operation& op;
  const PlanState& plan;
  RecordLayout layout;
  Crossing crossing;
};

class MusterEngine final : public RowEngine {
 public:
  explicit MusterEngine(GroupTransport transport) : transport_(std::move(transport)) {}

  Result<Dispatched> Dispatch(const Operation& op, Routing routing, const void* tokens,
                              const float* weights, const Messages& beside) override {
    const auto plan = std::make_shared<PlanState>(std::move(routing.plan));
    MUSTER_ASSIGN_OR_RETURN(Dispatched out, Send(op, *plan, &routing, tokens, weights, beside));
    out.plan = Plan(plan);
    return out;
  }

  Result<Dispatched> Replay(const Operation& op, const PlanState& plan, const void* tokens,
                            const float* weights, const Messages& beside) override {
    return Send(op, plan, nullptr, tokens, weights, beside);
  }

  Result<Tensor> Combine(const Operation& op, const PlanState& plan, const void* rows,
                         const float* weights) override {
    MUSTER_ASSIGN_OR_RETURN(Tensor out, op.NewTensor(plan.dtype, plan.num_tokens, plan.hidden));
    MUSTER_ASSIGN_OR_RETURN(Mover mover, Open(op, plan, Direction::kToTokens, /*num_weights=*/0));
    MUSTER_RETURN_IF_ERROR(
        mover.ToTokens([&](const LinkSet& set) { return mover.Reduce(set, rows, weights, out); }));
    return mover.crossing.Close(std::move(out));
  }

  // Weights cross even from a rank with no gradients for them, since its peers may have some.
  Result<DispatchGradients> DispatchBackward(const Operation& op, const PlanState& plan,
                                             const void* row_gradients,
                                             const float* weight_gradients) override {
    DispatchGradients out;
    MUSTER_ASSIGN_OR_RETURN(out.tokens, op.NewTensor(plan.dtype, plan.num_tokens, plan.hidden));
    MUSTER_ASSIGN_OR_RETURN(out.weights,
                            op.NewTensor(DType::kFloat32, plan.num_tokens, plan.top_k));
    MUSTER_ASSIGN_OR_RETURN(Mover mover, Open(op, plan, Direction::kToTokens, plan.top_k));
    MUSTER_RETURN_IF_ERROR(mover.ToTokens([&](const LinkSet& set) -> Status {
      MUSTER_RETURN_IF_ERROR(mover.GatherWeights(set, weight_gradients, out.weights));
      return mover.Reduce(set, row_gradients, nullptr, out.tokens);
    }));
    return mover.crossing.Close(std::move(out));
  }

  Result<CombineGradients> CombineBackward(const Operation& op, const PlanState& plan,
                                           const void* gradients, const void* rows,
                                           const float* weights) override {
    MUSTER_ASSIGN_OR_RETURN(CombineGradients out,
                            NewCombineGradients(op, plan, weights != nullptr));
    MUSTER_ASSIGN_OR_RETURN(Mover mover, Open(op, plan, Direction::kToExperts, /*num_weights=*/0));
    MUSTER_RETURN_IF_ERROR(mover.ToExperts([&](const LinkSet& set) -> Status {
      const kernels::ExpandRowsArgs args = mover.Expansion(set, gradients, out.rows);
      if (weights == nullptr) return op.kernels().ExpandRows(args, op.limited());
      kernels::ExpandWeightedArgs weighted = {args, rows, weights, out.weights.data<float>()};
      MUSTER_ASSIGN_OR_RETURN(const Buffer workspace,
                              op.NewBuffer(op.kernels().DotWorkspaceBytes(weighted)));
      weighted.workspace = workspace.get();
      return op.kernels().ExpandWeighted(weighted, op.limited());
    }));
    return mover.crossing.Close(std::move(out));
  }

 private:
  // For a call whose rows have the tokens' own type.
  Result<Mover> Open(const Operation& op, const PlanState& plan, Direction direction,
                     int64_t num_weights) const {
    return Mover::Open(op, transport_, plan, direction,
                       RecordLayout::For(plan.row_bytes(), 0, num_weights));
  }

  // `routing` is null once the plan has its links.
  Result<Dispatched> Send(const Operation& op, const PlanState& plan, const Routing* routing,
                          const void* tokens, const float* weights, const Messages& beside) const {
    MUSTER_ASSIGN_OR_RETURN(Dispatched out, NewDispatched(op, plan));
    const RecordLayout layout =
        RecordLayout::For(plan.fp8 ? plan.hidden : plan.row_bytes(), plan.fp8 ? out.scales.cols : 0,
                          plan.top_k, routing != nullptr ? plan.top_k : 0);
    MUSTER_ASSIGN_OR_RETURN(Mover mover,
                            Mover::Open(op, transport_, plan, Direction::kToExperts, layout));
    mover.crossing.TakeAlong(beside);
    MUSTER_RETURN_IF_ERROR(mover.ToExperts([&](const LinkSet& set) -> Status {
      MUSTER_RETURN_IF_ERROR(routing != nullptr ? mover.Link(set, *routing, weights, out)
                                                : mover.ScatterWeights(set, weights, out));
      return mover.ExpandTokens(set, tokens, out);
    }));
    return mover.crossing.Close(std::move(out));
  }

  GroupTransport transport_;
};

}  // namespace

std::unique_ptr<RowEngine> NewMusterEngine(const GroupTransport& transport) {
  return std::make_unique<MusterEngine>(transport);
}

}  // namespace muster::internal
