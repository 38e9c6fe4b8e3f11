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
#include <muster/pending.h>

namespace muster {
namespace internal {
struct PlanState;
}

// The routing of one dispatch. It never changes, except that each replay of a graph that captured
// the dispatch fills it in again. Any number can be alive. Work that uses it on another stream must
// be ordered after that dispatch.
class MUSTER_EXPORT Plan {
 public:
  Plan() = default;
  explicit Plan(std::shared_ptr<const internal::PlanState> state) : state_(std::move(state)) {}

  int64_t num_tokens() const;  // T
  int64_t num_rows() const;    // S, which in static mode is the capacity.
  // For each local expert and then each spare slot, padding included. On the host, and so empty in
  // static mode.
  const std::vector<int64_t>& rows_per_expert() const;
  // The same as int64 on the device, in both modes. In eager mode it shares the plan's memory.
  Tensor device_rows_per_expert() const;
  // In static mode, int64 [2] on the device: the rows that had no room on this rank or on their
  // way from it, and this rank's bad ids. Empty in eager mode, which drops nothing.
  Tensor num_dropped() const;
  // The expert of each of those blocks, or -1 for a spare slot that is not in use. Those come last.
  const std::vector<int64_t>& experts() const;
  // In the whole group, and so the same on every rank. If it is 0, all may leave out Borrow.
  int64_t num_loans() const;
  // The places, among this rank's experts, of those that it has lent. Borrow reads no others.
  const std::vector<int64_t>& lent() const;

  const std::shared_ptr<const internal::PlanState>& state() const { return state_; }

 private:
  std::shared_ptr<const internal::PlanState> state_;
};

// What static mode does about bad ids, and about rows past either capacity. All act as id -1.
enum class Overflow {
  kRaise,  // A later Session::Step or Health returns an error, on each rank of the group.
  kDrop,
};

enum class Engine {
  kMuster,  // Muster's kernels, over a Transport.
  kNcclEp,  // NVIDIA's libnccl_ep. It needs `max_tokens` and `shape`.
};

struct TokenShape {
  int64_t hidden = 0;
  int top_k = 0;
  DType dtype = DType::kBFloat16;
};

// What lending an expert costs, as the number of rows that take as long to compute. Both grow with
// the expert's size, so that does not come into it.
struct LoanCost {
  int64_t inside_host = 0;
  int64_t between_hosts = 0;  // At least as much.
};

// All but `name` and `overlap_sms` must be the same on every rank.
struct ExpertParallelOptions {
  int num_experts = 0;  // Over the whole group. Its members own equal, consecutive shares.
  int alignment = 1;    // Pads each expert's block to a multiple, with zero rows of weight 0.
  std::string name;     // The layer's label in profiling, and its name in `muster experts`.

  // These two choose static mode, which never waits for the device and can be captured in a graph.
  int64_t max_tokens = 0;  // The most T.
  int64_t capacity = 0;    // S, a multiple of `alignment`. Unused rows are zero.
  Overflow overflow = Overflow::kRaise;

  bool fp8 = false;  // Dispatch rows as e4m3 with scales. All else keeps the tokens' type.
  Engine engine = Engine::kMuster;
  // Every dispatch is checked against this. Without it, static mode can learn only afterwards that
  // ranks disagree, and the group then fails.
  std::optional<TokenShape> shape;
  // Says that the caller shares rows and results among the ranks that hold parts of one expert.
  // Without it, the ep group of a job whose etp is above 1 is refused.
  bool handles_etp = false;

  // In static mode, the most tokens that a rank sends to any other one. 0 is `max_tokens`.
  int64_t pair_capacity = 0;
  Transport transport = Transport::kAuto;
  int overlap_sms =
      32;  // The most SMs that each of Muster's kernels takes in a Start call. 0 is all.

  // Slots on each rank for copies of other ranks' experts, with which each dispatch evens out the
  // rows. It needs eager mode and Muster's engine.
  int spare_experts = 0;
  std::optional<LoanCost> loan_cost;  // By default an estimate for the device.
};

// The weights of a rank's experts, or their gradients. Each has a row for each expert.
using ExpertWeights = std::vector<TensorView>;

struct Dispatched {
  Tensor rows;     // [S, H], by local expert, then source rank, then token, then slot.
  Tensor weights;  // [S] fp32
  Plan plan;
  // With FP8, fp32 [S, ceil(H / kScaleBlock)]: an element is its FP8 value times its block's scale.
  Tensor scales;
  std::vector<Tensor> borrowed;  // What Borrow would return for the dispatch's `lend`.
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
  // Waits for the device. It fails on every rank alike.
  static Result<ExpertParallel> Create(const Group& group, const ExpertParallelOptions& options);

  int num_local_experts() const;
  int first_local_expert() const;
  int spare_experts() const;
  Transport transport() const;  // The one that it has taken on this rank's host.

  // tokens [T, H] is bf16, fp16 or fp32, expert_ids [T, K] int32 or int64, and weights [T, K] fp32.
  // Id -1 skips its slot. In eager mode it waits for the device once, for the counts, and a bad
  // argument on any rank gives every rank the same error and leaves the group usable.
  // With `lend` it is a Borrow too, whose weights travel at the same time as the rows.
  Result<Dispatched> Dispatch(TensorView tokens, TensorView expert_ids, TensorView weights,
                              const CallOptions& call = {}, const ExpertWeights& lend = {}) const;

  // For a caller that has found `problem` with its own arguments. In eager mode it takes part in
  // the others' Dispatch, so that every rank gets that error. Returns the error.
  Status RefuseDispatch(const std::string& problem, const CallOptions& call = {}) const;

  // Static dispatch and the methods below refuse a bad argument before they send anything, as Group
  // describes. One that takes a plan may be tried again within 5 s, while the others wait in it.

  // Routes as an earlier dispatch did, for activation recomputation.
  Result<Dispatched> Dispatch(TensorView tokens, const Plan& plan, TensorView weights,
                              const CallOptions& call = {}, const ExpertWeights& lend = {}) const;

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

  // From each [local experts, N] of any type to [spare_experts, N]: the weights of the experts in
  // this rank's spare slots, and zeros for a slot that is not in use. All travel in one exchange.
  Result<std::vector<Tensor>> Borrow(const ExpertWeights& own, const Plan& plan,
                                     const CallOptions& call = {}) const;

  // From the gradients of Borrow's results, which are bf16, fp16 or fp32, to what is to be added to
  // those of `own`. Each expert's is added up in fp32, in its borrowers' rank order, and rounded
  // once to the gradients' type. A rank that has borrowed nothing may pass gradients with no rows,
  // and one that has lent nothing gets such.
  Result<std::vector<Tensor>> BorrowBackward(const ExpertWeights& gradients, const Plan& plan,
                                             const CallOptions& call = {}) const;

  // The same calls, for overlap. Each follows what is already on `call.stream`, but runs on the
  // group's own stream, or on the CPU on another thread, which then calls the allocator.
  // Another communicator's kernels may then run beside it; see NCCL_LAUNCH_ORDER_IMPLICIT.
  Pending<Dispatched> StartDispatch(TensorView tokens, TensorView expert_ids, TensorView weights,
                                    const CallOptions& call = {},
                                    const ExpertWeights& lend = {}) const;
  Pending<Dispatched> StartDispatch(TensorView tokens, const Plan& plan, TensorView weights,
                                    const CallOptions& call = {},
                                    const ExpertWeights& lend = {}) const;
  Pending<Tensor> StartCombine(TensorView rows, const Plan& plan,
                               std::optional<TensorView> weights = {},
                               const CallOptions& call = {}) const;
  Pending<DispatchGradients> StartDispatchBackward(TensorView row_gradients, const Plan& plan,
                                                   std::optional<TensorView> weight_gradients = {},
                                                   const CallOptions& call = {}) const;
  Pending<CombineGradients> StartCombineBackward(TensorView gradients, TensorView rows,
                                                 const Plan& plan,
                                                 std::optional<TensorView> weights = {},
                                                 const CallOptions& call = {}) const;
  Pending<std::vector<Tensor>> StartBorrow(const ExpertWeights& own, const Plan& plan,
                                           const CallOptions& call = {}) const;
  Pending<std::vector<Tensor>> StartBorrowBackward(const ExpertWeights& gradients, const Plan& plan,
                                                   const CallOptions& call = {}) const;

 private:
  struct State;
  explicit ExpertParallel(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace muster
