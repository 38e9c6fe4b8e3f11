// Sends tokens to their experts and brings the results back.
//
// T is this rank's number of tokens, H the hidden size, K the experts per token, and S the number
// of rows that this rank's experts receive. T and S differ between ranks, and either may be 0.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <muster/group.h>

namespace muster {
namespace internal {
struct PlanState;
}

// The routing of one dispatch. It never changes, and any number can be alive. Work that uses it on
// another stream must be ordered after that dispatch, and must finish before the plan is released.
class MUSTER_EXPORT Plan {
 public:
  Plan() = default;
  explicit Plan(std::shared_ptr<const internal::PlanState> state) : state_(std::move(state)) {}

  int64_t num_tokens() const;  // T
  int64_t num_rows() const;    // S
  // For each local expert, padding included. On the host.
  const std::vector<int64_t>& rows_per_expert() const;

 private:
  friend class ExpertParallel;
  std::shared_ptr<const internal::PlanState> state_;
};

struct ExpertParallelOptions {
  int num_experts = 0;  // Over the whole group. Its members own equal, consecutive shares.
  int alignment = 1;    // Pads each expert's block to a multiple, with zero rows of weight 0.
  std::string name;     // A label by which profiling can select this layer.
};

struct Dispatched {
  Tensor rows;     // [S, H], by local expert, then source rank, then token, then slot.
  Tensor weights;  // [S] fp32
  Plan plan;
};

struct DispatchGradients {
  Tensor tokens;   // [T, H]
  Tensor weights;  // [T, K] fp32
};

struct CombineGradients {
  Tensor rows;     // [S, H]
  Tensor weights;  // [S] fp32. Empty if the combine had none.
};

// Every method is collective over the group, on ranks with no tokens and no rows too.
class MUSTER_EXPORT ExpertParallel {
 public:
  static Result<ExpertParallel> Create(const Group& group, const ExpertParallelOptions& options);

  int num_local_experts() const;
  int first_local_expert() const;

  // tokens [T, H] is bf16, fp16 or fp32, expert_ids [T, K] int32 or int64, and weights [T, K] fp32.
  // Id -1 skips its slot. Waits for the device once, for the counts. A bad argument on any rank
  // gives every rank the same error, and leaves the group usable.
  Result<Dispatched> Dispatch(TensorView tokens, TensorView expert_ids, TensorView weights,
                              const CallOptions& call = {}) const;

  // The methods below never wait for the device. They check their arguments before they send
  // anything, so an error reaches this rank alone, and the others wait for it to call again.

  // Routes as an earlier dispatch did, for activation recomputation.
  Result<Dispatched> Dispatch(TensorView tokens, const Plan& plan, TensorView weights,
                              const CallOptions& call = {}) const;

  // Returns [T, H]: for each token the sum of its rows [S, H], times their weights [S] if given.
  Result<Tensor> Combine(TensorView rows, const Plan& plan, std::optional<TensorView> weights = {},
                         const CallOptions& call = {}) const;

  // From the gradients of Dispatched::rows and, unless they are all 0, of Dispatched::weights.
  Result<DispatchGradients> DispatchBackward(TensorView row_gradients, const Plan& plan,
                                             std::optional<TensorView> weight_gradients = {},
                                             const CallOptions& call = {}) const;

  // From the gradient [T, H] of Combine's result. `rows` and `weights` are as Combine had them,
  // though `rows` is not read if there are no weights.
  Result<CombineGradients> CombineBackward(TensorView gradients, TensorView rows, const Plan& plan,
                                           std::optional<TensorView> weights = {},
                                           const CallOptions& call = {}) const;

 private:
  struct State;
  explicit ExpertParallel(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace muster
