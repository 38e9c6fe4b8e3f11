#include "worker/ep/transfer.h"

namespace muster::internal {
namespace {

// One kind of per-token data, at both ends of the wire.
struct Wire {
  static Result<Wire> Make(const Operation& op, const PlanState& plan, size_t bytes_per_token) {
    Wire wire = {.bytes_per_token = bytes_per_token};
    MUSTER_ASSIGN_OR_RETURN(wire.own, op.NewBuffer(plan.num_sent * bytes_per_token));
    MUSTER_ASSIGN_OR_RETURN(wire.arrivals,
                            op.NewBuffer(plan.arrivals.num_tokens * bytes_per_token));
    return wire;
  }

  float* own_floats() const { return static_cast<float*>(own.get()); }
  float* arrival_floats() const { return static_cast<float*>(arrivals.get()); }

  Buffer own;       // For this rank's tokens, by destination.
  Buffer arrivals;  // For other ranks' tokens, by source.
  size_t bytes_per_token;
};

enum class Direction { kToExperts, kToTokens };

// Both ends know the counts, so both leave out the same empty messages.
void AddTransfers(std::vector<Transfer>& transfers, const Buffer& buffer,
                  const std::vector<int64_t>& tokens_per_peer, size_t bytes_per_token) {
  auto* next = static_cast<char*>(buffer.get());
  for (size_t peer = 0; peer < tokens_per_peer.size(); ++peer) {
    const size_t bytes = tokens_per_peer[peer] * bytes_per_token;
    if (bytes == 0) continue;
    transfers.push_back({static_cast<int>(peer), next, bytes});
    next += bytes;
  }
}

Status Cross(const Operation& op, const PlanState& plan, Direction direction,
             const std::vector<Wire>& wires) {
  std::vector<Transfer> own;
  std::vector<Transfer> arrivals;
  for (const Wire& wire : wires) {
    AddTransfers(own, wire.own, plan.sent_to, wire.bytes_per_token);
    AddTransfers(arrivals, wire.arrivals, plan.received_from, wire.bytes_per_token);
  }
  return direction == Direction::kToExperts ? op.Exchange(own, arrivals)
                                            : op.Exchange(arrivals, own);
}

// A tensor with a row for each of the plan's rows, in which only the padding is filled in.
Result<Tensor> NewPaddedRows(const Operation& op, const PlanState& plan, DType dtype,
                             int64_t cols) {
  MUSTER_ASSIGN_OR_RETURN(Tensor rows, op.NewTensor(dtype, plan.num_rows, cols));
  if (plan.padding != nullptr) {
    const auto num_experts = static_cast<int32_t>(plan.rows_per_expert.size());
    MUSTER_RETURN_IF_ERROR(op.kernels().ZeroRows(
        {plan.padding.get(), num_experts, cols, dtype, rows.data()}, op.stream()));
  }
  return rows;
}

// Sums the rows of each token, while `passenger` crosses back beside them if there is one.
Result<Tensor> ReduceAcross(const Operation& op, const PlanState& plan, const void* rows,
                            const float* weights, const Wire* passenger) {
  MUSTER_ASSIGN_OR_RETURN(Tensor tokens,
                          op.NewTensor(plan.dtype, plan.own.num_tokens, plan.hidden));
  MUSTER_ASSIGN_OR_RETURN(const Wire sums, Wire::Make(op, plan, plan.row_bytes()));
  std::vector<Wire> wires = {sums};
  if (passenger != nullptr) wires.push_back(*passenger);

  MUSTER_RETURN_IF_ERROR(op.kernels().ReduceRows(
      {plan.Linked(plan.arrivals), rows, weights, nullptr, sums.arrivals.get()}, op.stream()));
  MUSTER_RETURN_IF_ERROR(Cross(op, plan, Direction::kToTokens, wires));
  MUSTER_RETURN_IF_ERROR(op.kernels().ReduceRows(
      {plan.Linked(plan.own), rows, weights, sums.own.get(), tokens.data()}, op.stream()));
  return tokens;
}

}  // namespace

Result<Dispatched> DispatchRows(const Operation& op, const PlanState& plan, const void* tokens,
                                const float* weights, const DraftPlan* draft) {
  const size_t slot_bytes = plan.top_k * sizeof(float);
  Dispatched out;
  MUSTER_ASSIGN_OR_RETURN(out.rows, NewPaddedRows(op, plan, plan.dtype, plan.hidden));
  MUSTER_ASSIGN_OR_RETURN(out.weights, NewPaddedRows(op, plan, DType::kFloat32, 1));
  MUSTER_ASSIGN_OR_RETURN(const Wire token_wire, Wire::Make(op, plan, plan.row_bytes()));
  MUSTER_ASSIGN_OR_RETURN(const Wire weight_wire, Wire::Make(op, plan, slot_bytes));
  std::vector<Wire> wires = {token_wire, weight_wire};
  if (draft != nullptr) {
    wires.push_back(
        {draft->remote_links, plan.arrivals.by_slot, plan.top_k * sizeof(kernels::Link)});
  }
  const auto expand = [&](const LinkSet& links, const void* from, const float* from_weights) {
    MUSTER_RETURN_IF_ERROR(op.kernels().ExpandRows(
        {plan.Linked(links), from, out.rows.data(), token_wire.own.get()}, op.stream()));
    return op.ForEach(links.num_tokens * plan.top_k,
                      kernels::ScatterWeights{links.by_slot.get(), plan.top_k, from_weights,
                                              out.weights.data<float>(), weight_wire.own_floats()});
  };

  // Slots for other destinations are sent too, and must not hold leftovers.
  MUSTER_RETURN_IF_ERROR(op.Fill(weight_wire.own.get(), 0, plan.num_sent * slot_bytes));
  MUSTER_RETURN_IF_ERROR(expand(plan.own, tokens, weights));
  MUSTER_RETURN_IF_ERROR(Cross(op, plan, Direction::kToExperts, wires));
  if (draft != nullptr) {
    MUSTER_RETURN_IF_ERROR(
        op.ForEach(plan.arrivals.num_tokens,
                   kernels::AdoptLinks{plan.arrivals.by_slot.get(), plan.top_k, plan.num_rows,
                                       plan.arrivals.by_token.get()}));
  }
  MUSTER_RETURN_IF_ERROR(
      expand(plan.arrivals, token_wire.arrivals.get(), weight_wire.arrival_floats()));
  return out;
}

Result<Tensor> CombineRows(const Operation& op, const PlanState& plan, const void* rows,
                           const float* weights) {
  return ReduceAcross(op, plan, rows, weights, nullptr);
}

Result<DispatchGradients> ReturnGradients(const Operation& op, const PlanState& plan,
                                          const void* row_gradients,
                                          const float* weight_gradients) {
  DispatchGradients out;
  MUSTER_ASSIGN_OR_RETURN(out.weights,
                          op.NewTensor(DType::kFloat32, plan.own.num_tokens, plan.top_k));
  // It crosses even on a rank with no weight gradients, since its peers may have some.
  MUSTER_ASSIGN_OR_RETURN(const Wire wire, Wire::Make(op, plan, plan.top_k * sizeof(float)));
  const auto gather = [&](const LinkSet& links, float* to) {
    return op.ForEach(links.num_tokens * plan.top_k,
                      kernels::GatherWeights{links.by_slot.get(), plan.top_k, weight_gradients,
                                             wire.own_floats(), to});
  };

  MUSTER_RETURN_IF_ERROR(gather(plan.arrivals, wire.arrival_floats()));
  MUSTER_ASSIGN_OR_RETURN(out.tokens, ReduceAcross(op, plan, row_gradients, nullptr, &wire));
  MUSTER_RETURN_IF_ERROR(gather(plan.own, out.weights.data<float>()));
  return out;
}

Result<CombineGradients> DispatchCombineGradients(const Operation& op, const PlanState& plan,
                                                  const void* gradients, const void* rows,
                                                  const float* weights) {
  CombineGradients out;
  MUSTER_ASSIGN_OR_RETURN(out.rows, NewPaddedRows(op, plan, plan.dtype, plan.hidden));
  if (weights != nullptr) {
    MUSTER_ASSIGN_OR_RETURN(out.weights, NewPaddedRows(op, plan, DType::kFloat32, 1));
  }
  MUSTER_ASSIGN_OR_RETURN(const Wire wire, Wire::Make(op, plan, plan.row_bytes()));
  const auto expand = [&](const LinkSet& links, const void* from) {
    const kernels::ExpandRowsArgs args = {plan.Linked(links), from, out.rows.data(),
                                          wire.own.get()};
    if (weights == nullptr) return op.kernels().ExpandRows(args, op.stream());
    return op.kernels().ExpandWeighted({args, rows, weights, out.weights.data<float>()},
                                       op.stream());
  };

  MUSTER_RETURN_IF_ERROR(expand(plan.own, gradients));
  MUSTER_RETURN_IF_ERROR(Cross(op, plan, Direction::kToExperts, {wire}));
  MUSTER_RETURN_IF_ERROR(expand(plan.arrivals, wire.arrivals.get()));
  return out;
}

}  // namespace muster::internal
