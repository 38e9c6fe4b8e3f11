#include <muster/loss.h>

#include "worker/session/kept_memory.h"
#include "worker/session/operation.h"

namespace muster {

using internal::Array;
using internal::Describe;
using internal::KeepForLaterCalls;
using internal::KeptMemoryUse;
using internal::Operation;
using kernels::LossSum;
using kernels::LossTotal;

namespace {

Status CheckCount(const TokenCount& count) {
  if (count.host < 0) return InvalidArgument("the token count ", count.host, " is negative");
  if (count.device == nullptr) return {};
  return internal::CheckView("the token count", {count.device, DType::kInt64, 1});
}

Status CheckLosses(std::string_view name, const TensorView& losses) {
  MUSTER_RETURN_IF_ERROR(internal::CheckView(name, losses));
  if (IsFloat(losses.dtype)) return {};
  return InvalidArgument(name, " is ", Describe(losses), " but must be bf16, fp16 or fp32");
}

Status CheckMasked(const TensorView& losses, const TensorView& mask) {
  MUSTER_RETURN_IF_ERROR(CheckLosses("losses", losses));
  MUSTER_RETURN_IF_ERROR(internal::CheckView("mask", mask));
  if (mask.size() == losses.size()) return {};
  return InvalidArgument("mask is ", Describe(mask), " but losses is ", Describe(losses));
}

kernels::Elements ElementsOf(const TensorView& view) {
  return {view.size() > 0 ? view.data : nullptr, view.dtype};
}

// A LossTotal, seen as its first field.
Result<Tensor> NewTotal(const Operation& op) {
  static_assert(offsetof(LossTotal, value) == 0);
  MUSTER_ASSIGN_OR_RETURN(Buffer total, op.NewBuffer(sizeof(LossTotal)));
  return Tensor{std::move(total), DType::kFloat32, 1};
}

Result<Array<LossSum>> Weigh(const Operation& op, const TensorView& mean, const TokenCount& count) {
  MUSTER_ASSIGN_OR_RETURN(Array<LossSum> sum, op.NewArray<LossSum>(1));
  MUSTER_RETURN_IF_ERROR(
      op.ForEach(1, kernels::WeighMeanLoss{ElementsOf(mean), count.device, count.host, sum.get()}));
  return sum;
}

Result<Array<LossSum>> Sum(const Operation& op, const TensorView& losses, const TensorView& mask) {
  MUSTER_ASSIGN_OR_RETURN(Array<LossSum> sum, op.NewArray<LossSum>(1));
  MUSTER_RETURN_IF_ERROR(op.kernels().SumLosses(
      {ElementsOf(losses), ElementsOf(mask), losses.size(), sum.get()}, op.stream()));
  return sum;
}

// The one collective of every form. `make_sum` queues this rank's part, and returns it.
template <typename MakeSum>
Result<Tensor> Aggregate(const Operation& op, const LossOptions& options, MakeSum make_sum) {
  const int size = op.membership().size();
  const Region region = op.Begin(Op::kLossAggregate, size * sizeof(LossSum));
  return op.AbortIfFailed([&]() -> Result<Tensor> {
    MUSTER_ASSIGN_OR_RETURN(const Array<LossSum> own, make_sum());
    MUSTER_ASSIGN_OR_RETURN(const Array<LossSum> sums, op.NewArray<LossSum>(size));
    MUSTER_ASSIGN_OR_RETURN(Tensor total, NewTotal(op));
    MUSTER_RETURN_IF_ERROR(op.AllGather(own.get(), sums.get(), sizeof(LossSum)));
    const int scale = options.grad_reduction == GradReduction::kMean ? size : 1;
    MUSTER_RETURN_IF_ERROR(op.ForEach(1, kernels::TotalLoss{sums.get(), size, op.membership().rank,
                                                            scale, total.data<LossTotal>()}));
    if (options.report && op.profiler() != nullptr) {
      MUSTER_RETURN_IF_ERROR(op.profiler()->steps().ReportLoss(total.data<float>(), op.stream()));
    }
    return total;
  }());
}

}  // namespace

Result<Tensor> Loss::Backward(const float* upstream, const CallOptions& call) const {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::OpenLocal(group_, call));
  MUSTER_ASSIGN_OR_RETURN(Tensor out, op.NewTensor(input_.dtype, input_.rows, input_.cols));
  MUSTER_RETURN_IF_ERROR(
      op.ForEach(out.size(), kernels::LossGradient{value_.data<LossTotal>(), ElementsOf(mask_),
                                                   upstream, out.dtype, out.data()}));
  return out;
}

Result<Loss> AggregateLoss(const Group& group, TensorView local_mean, TokenCount num_tokens,
                           const LossOptions& options, const CallOptions& call) {
  MUSTER_RETURN_IF_ERROR(CheckLosses("local_mean", local_mean));
  MUSTER_RETURN_IF_ERROR(CheckCount(num_tokens));
  const bool known_empty = num_tokens.device == nullptr && num_tokens.host == 0;
  if (local_mean.size() > 1 || (local_mean.size() == 0 && !known_empty)) {
    return InvalidArgument("local_mean is ", Describe(local_mean), " but must be one number");
  }
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::Open(group, call));
  MUSTER_ASSIGN_OR_RETURN(
      Tensor total, Aggregate(op, options, [&] { return Weigh(op, local_mean, num_tokens); }));
  return Loss(group, std::move(total), local_mean, {});
}

Result<Loss> AggregateTokenLosses(const Group& group, TensorView losses, TensorView mask,
                                  const LossOptions& options, const CallOptions& call) {
  MUSTER_RETURN_IF_ERROR(CheckMasked(losses, mask));
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::Open(group, call));
  MUSTER_ASSIGN_OR_RETURN(Tensor total,
                          Aggregate(op, options, [&] { return Sum(op, losses, mask); }));
  return Loss(group, std::move(total), losses, mask);
}

Result<LossAccumulator> LossAccumulator::Create(const Group& group, TokenCount step_num_tokens,
                                                const LossOptions& options,
                                                const CallOptions& call) {
  MUSTER_RETURN_IF_ERROR(CheckCount(step_num_tokens));
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::Open(group, call));
  // Aggregating a sum of 0 with the step's count yields the scale, and starts the running sum.
  MUSTER_ASSIGN_OR_RETURN(Array<LossSum> sum, op.AbortIfFailed(Weigh(op, {}, step_num_tokens)));
  MUSTER_ASSIGN_OR_RETURN(Tensor total, Aggregate(op, {options.grad_reduction, /*report=*/false},
                                                  [&] { return Result(sum); }));
  total.buffer = KeepForLaterCalls(op, total.buffer);
  return LossAccumulator(group, options, KeepForLaterCalls(op, sum), std::move(total));
}

Result<Loss> LossAccumulator::Add(TensorView losses, TensorView mask, const CallOptions& call) {
  return Share(losses, mask, sum_.get(), call);
}

Result<Loss> LossAccumulator::Repeat(TensorView losses, TensorView mask,
                                     const CallOptions& call) const {
  return Share(losses, mask, nullptr, call);
}

Result<Loss> LossAccumulator::Share(TensorView losses, TensorView mask, void* step_sum,
                                    const CallOptions& call) const {
  MUSTER_RETURN_IF_ERROR(CheckMasked(losses, mask));
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::OpenLocal(group_, call));
  const KeptMemoryUse uses[] = {{op, sum_}, {op, total_.buffer}};
  MUSTER_ASSIGN_OR_RETURN(const Array<LossSum> micro_batch, Sum(op, losses, mask));
  MUSTER_ASSIGN_OR_RETURN(Tensor share, NewTotal(op));
  MUSTER_RETURN_IF_ERROR(op.ForEach(
      1, kernels::AddMicroBatch{micro_batch.get(), total_.data<LossTotal>(),
                                static_cast<LossSum*>(step_sum), share.data<LossTotal>()}));
  return Loss(group_, std::move(share), losses, mask);
}

Result<Tensor> LossAccumulator::Value(const CallOptions& call) const {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::Open(group_, call));
  const KeptMemoryUse use(op, sum_);
  return Aggregate(op, options_, [&] { return Result(std::static_pointer_cast<LossSum>(sum_)); });
}

}  // namespace muster
