#include "worker/lib/session/call.h"

#include <cstring>

#include "common/mix.h"
#include "common/ops.h"

namespace muster::internal {
namespace {

using Outcome = CallRecord::Outcome;

// No member gets this far ahead of one that can be heard.
constexpr size_t kMaxUnmatchedCalls = 16384;

std::string DescribeLayerCall(Op op, const Call& call) {
  std::string text = StrCat(NameOf(op), " of layer ", call.layer);
  if (!call.name.view().empty()) text += StrCat(" (", call.name.view(), ")");
  if (call.origin != 0) text += StrCat(" on the plan of call ", call.origin);
  if (call.shape.hidden != 0) text += " for " + DescribeShape(call.shape);
  if (call.lent.digest != 0) text += " with " + DescribeWeights(call.lent);
  return text;
}

std::string DescribeCall(const Call& call) {
  const char* reduction =
      call.grad_reduction == GradReduction::kSum ? " with grad_reduction sum" : "";
  switch (call.kind) {
    case Call::Kind::kNewLayer:
      return StrCat("ExpertParallel, to make layer ", call.layer);
    case Call::Kind::kDispatch:
      return DescribeLayerCall(Op::kEpDispatch, call);
    case Call::Kind::kCombine:
      return DescribeLayerCall(Op::kEpCombine, call);
    case Call::Kind::kDispatchBackward:
      return DescribeLayerCall(Op::kEpDispatchBackward, call);
    case Call::Kind::kCombineBackward:
      return DescribeLayerCall(Op::kEpCombineBackward, call);
    case Call::Kind::kBorrow:
      return DescribeLayerCall(Op::kEpBorrow, call);
    case Call::Kind::kBorrowBackward:
      return DescribeLayerCall(Op::kEpBorrowBackward, call);
    case Call::Kind::kLoss:
      return StrCat(NameOf(Op::kLossAggregate), reduction);
    case Call::Kind::kNewAccumulator:
      return StrCat("LossAccumulator", reduction);
    case Call::Kind::kAccumulatedLoss:
      return StrCat("the value of the LossAccumulator of call ", call.origin);
    case Call::Kind::kAllReduce:
      return StrCat(NameOf(Op::kAllReduce), " of ", Plural(call.count, "value"));
  }
  return "something unknown";
}

}  // namespace

std::string DescribeShape(const TokenShape& shape) {
  return StrCat(NameOf(shape.dtype), " tokens of hidden size ", shape.hidden, " with top-k ",
                shape.top_k);
}

std::string DescribeWeights(const kernels::WeightShapes& shapes) {
  const std::string_view text(shapes.text, strnlen(shapes.text, sizeof(shapes.text)));
  return shapes.digest == 0 ? "no weights" : StrCat("weights of ", text, " for each expert");
}

uint64_t CallRecord::Digest() const {
  uint64_t digest = 0;
  const auto add = [&](auto... fields) {
    ((digest = Mix(digest, static_cast<uint64_t>(fields))), ...);
  };
  add(place, outcome, call.kind, call.layer, call.origin, call.shape.hidden, call.shape.top_k,
      call.shape.dtype, call.grad_reduction, call.count, call.lent.digest);
  return std::max<uint64_t>(digest, 1);
}

std::string CallRecord::Describe() const {
  if (outcome != Outcome::kMade) {
    return StrCat("rank ", job_rank, " has refused it (", problem.view(), ")");
  }
  const std::string after =
      problem.view().empty() ? "" : StrCat(", after a call that it refused (", problem.view(), ")");
  return StrCat("rank ", job_rank, " calls ", DescribeCall(call), after);
}

Finding Finding::Of(std::string_view group, CallRecord one, CallRecord other) {
  if (other.job_rank < one.job_rank) std::swap(one, other);
  const bool were_made = one.outcome == Outcome::kMade && other.outcome == Outcome::kMade;
  const std::string text =
      one.place == other.place
          ? StrCat(" disagree on its call ", one.place, ": ", one.Describe(), ", but ",
                   other.Describe())
          : StrCat(" replay different graphs: ", one.Describe(), " as call ", one.place, ", but ",
                   other.Describe(), " as call ", other.place);
  return {were_made ? std::min(one.place, other.place) : 0,
          Text::From(StrCat("the members of group ", group, text))};
}

void CallComparison::AddOwn(const CallRecord& record) {
  if (record.outcome != Outcome::kPutOff) own_.push_back(record);
}

void CallComparison::AddOthers(const CallRecord& record, Clock::time_point now) {
  if (record.outcome == Outcome::kPutOff) {
    put_off_ = record;
    put_off_at_ = now;
  } else {
    put_off_.reset();
    others_.push_back(record);
  }
}

std::optional<Finding> CallComparison::Compare(Clock::time_point now, bool has_other_left) {
  has_given_up_ |= own_.size() + others_.size() > kMaxUnmatchedCalls;
  if (has_given_up_) {
    own_.clear();
    others_.clear();
  }
  for (; !own_.empty() && !others_.empty(); own_.pop_front(), others_.pop_front()) {
    if (own_.front().Digest() == others_.front().Digest()) continue;
    return Finding::Of(group_, own_.front(), others_.front());
  }
  // If this member had put the call off too, the other is only late.
  const bool is_awaited = put_off_ && !own_.empty() && own_.front().problem.view().empty();
  if (is_awaited && (has_other_left || now - put_off_at_ >= kRetryPatience)) {
    return Finding::Of(group_, own_.front(), *put_off_);
  }
  return std::nullopt;
}

}  // namespace muster::internal
