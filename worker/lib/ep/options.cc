#include "worker/lib/ep/options.h"

#include <algorithm>

namespace muster::internal {
namespace {

constexpr int kMaxExperts = 1 << 16;
constexpr int kMaxAlignment = 1 << 16;

Status CheckMode(const ExpertParallelOptions& options, int group_size) {
  const int64_t most_tokens = kMaxLinks / group_size;
  if (options.max_tokens < 0 || options.max_tokens > most_tokens) {
    return InvalidArgument("max_tokens is ", options.max_tokens, " but must be from 1 to ",
                           most_tokens);
  }
  if (options.capacity < 0 || options.capacity > kMaxLinks ||
      options.capacity % options.alignment != 0) {
    return InvalidArgument("capacity is ", options.capacity, " but must be a multiple of the ",
                           "alignment, ", options.alignment, ", from 1 to ", kMaxLinks);
  }
  const bool wants_max_tokens = IsStatic(options) || options.engine == Engine::kNcclEp;
  if (wants_max_tokens && options.max_tokens == 0) {
    return InvalidArgument(IsStatic(options) ? "capacity" : "engine nccl_ep", " needs max_tokens");
  }
  if (!wants_max_tokens && options.max_tokens > 0) {
    return InvalidArgument("max_tokens needs capacity: static mode takes both");
  }
  if (options.pair_capacity < 0) {
    return InvalidArgument("pair_capacity is ", options.pair_capacity, " but must be 1 or more");
  }
  if (options.pair_capacity > 0 && !IsStatic(options)) {
    return InvalidArgument("pair_capacity is for static mode; give max_tokens and capacity");
  }
  if (options.overflow == Overflow::kDrop && !IsStatic(options)) {
    return InvalidArgument("only static mode can drop rows; give max_tokens and capacity");
  }
  return {};
}

Status CheckSpares(const ExpertParallelOptions& options, int group_size) {
  const int most = kMaxExperts / group_size;
  if (options.spare_experts < 0 || options.spare_experts > most) {
    return InvalidArgument("spare_experts is ", options.spare_experts, " but must be from 0 to ",
                           most);
  }
  const auto [inside, between] = options.loan_cost.value_or(LoanCost());
  if (inside < 0 || between < inside || between > kMaxLinks) {
    return InvalidArgument("loan_cost is ", inside, " inside a host and ", between,
                           " between hosts, but must be from 0 to ", kMaxLinks,
                           ", and no less between hosts");
  }
  if (options.spare_experts == 0) return {};
  if (options.engine == Engine::kNcclEp) {
    return InvalidArgument("engine nccl_ep does not support spare_experts");
  }
  if (IsStatic(options)) {
    return InvalidArgument("static mode does not support spare_experts, because the host plans ",
                           "the loans from the counts; leave out max_tokens and capacity");
  }
  return {};
}

// What one rank tells the others.
struct Statement {
  FixedText<256> settings;
  FixedText<512> problem;
  StatusCode code;
};

}  // namespace

std::string Describe(const ExpertParallelOptions& options) {
  std::string text =
      StrCat(Plural(options.num_experts, "expert"), ", alignment ", options.alignment);
  if (options.max_tokens != 0) text += StrCat(", max_tokens ", options.max_tokens);
  text += options.capacity != 0 ? StrCat(", capacity ", options.capacity) : ", eager mode";
  if (options.pair_capacity != 0) text += StrCat(", pair_capacity ", options.pair_capacity);
  if (options.overflow == Overflow::kDrop) text += ", overflow drop";
  if (options.spare_experts != 0) text += StrCat(", spare_experts ", options.spare_experts);
  if (const auto& cost = options.loan_cost) {
    text += StrCat(", loan_cost ", cost->inside_host, " and ", cost->between_hosts);
  }
  if (options.fp8) text += ", FP8";
  if (options.engine == Engine::kNcclEp) text += ", engine nccl_ep";
  if (options.transport != Transport::kAuto) {
    text += StrCat(", transport ", NameOf(options.transport));
  }
  if (options.shape) text += ", " + DescribeShape(*options.shape);
  return text;
}

Status CheckOptions(const ExpertParallelOptions& options, const GroupSpec& spec) {
  if (spec.etp > 1 && !options.handles_etp) {
    return FailedPrecondition(
        "the job has etp=", spec.etp,
        ", which splits each expert over that many ranks, but a "
        "dispatch reaches only one of them. If your experts are whole, start the job with --etp 1, "
        "since etp is otherwise tp. If you share the rows over etp yourself, set handles_etp");
  }
  const int group_size = spec.size();
  if (options.num_experts < 1 || options.num_experts > kMaxExperts ||
      options.num_experts % group_size != 0) {
    return InvalidArgument("num_experts is ", options.num_experts, " but must be a multiple of ",
                           "the group's size, ", group_size, ", from 1 to ", kMaxExperts);
  }
  if (options.alignment < 1 || options.alignment > kMaxAlignment) {
    return InvalidArgument("alignment is ", options.alignment, " but must be from 1 to ",
                           kMaxAlignment);
  }
  if (const auto& shape = options.shape;
      shape && (shape->hidden < 1 || shape->top_k < 1 || !IsFloat(shape->dtype))) {
    return InvalidArgument("shape is ", DescribeShape(*shape),
                           " but must be bf16, fp16 or fp32, with sizes of 1 or more");
  }
  if (options.overlap_sms < 0) {
    return InvalidArgument("overlap_sms is ", options.overlap_sms, " but must be 0 or more");
  }
  MUSTER_RETURN_IF_ERROR(CheckSpares(options, group_size));
  return CheckMode(options, group_size);
}

Status CheckArguments(const ExpertParallelOptions& options, int group_size,
                      const TensorView& tokens, const TensorView& ids, const TensorView& weights) {
  MUSTER_RETURN_IF_ERROR(CheckView("tokens", tokens));
  MUSTER_RETURN_IF_ERROR(CheckView("expert_ids", ids));
  MUSTER_RETURN_IF_ERROR(CheckView("weights", weights));
  if (!IsFloat(tokens.dtype) || tokens.cols < 1 || tokens.cols > kMaxLinks) {
    return InvalidArgument("tokens is ", Describe(tokens),
                           " but must be bf16, fp16 or fp32, with 1 to ", kMaxLinks, " columns");
  }
  if ((ids.dtype != DType::kInt32 && ids.dtype != DType::kInt64) || ids.rows != tokens.rows ||
      ids.cols < 1) {
    return InvalidArgument("expert_ids is ", Describe(ids), " but must be int32 or int64 [",
                           tokens.rows, ", K], with K of 1 or more");
  }
  if (ids.size() > kMaxLinks ||
      ids.cols > kMaxLinks / std::max<int64_t>(options.max_tokens * group_size, 1)) {
    return InvalidArgument("expert_ids is ", Describe(ids), ", which makes over ", kMaxLinks,
                           " slots");
  }
  if (weights.dtype != DType::kFloat32 || weights.rows != ids.rows || weights.cols != ids.cols) {
    return InvalidArgument("weights is ", Describe(weights), " but must be ",
                           Describe({nullptr, DType::kFloat32, ids.rows, ids.cols}));
  }
  if (options.max_tokens > 0 && tokens.rows > options.max_tokens) {
    return InvalidArgument("tokens has ", tokens.rows, " tokens but max_tokens is ",
                           options.max_tokens);
  }
  if (const auto& shape = options.shape;
      shape &&
      (tokens.cols != shape->hidden || ids.cols != shape->top_k || tokens.dtype != shape->dtype)) {
    return InvalidArgument("it has ",
                           DescribeShape({tokens.cols, static_cast<int>(ids.cols), tokens.dtype}),
                           ", but the layer was made for ", DescribeShape(*shape));
  }
  return {};
}

Status Agree(const Operation& op, std::string_view settings, const Status& problem) {
  const Statement own = {FixedText<256>::From(settings), FixedText<512>::From(problem.message()),
                         problem.code()};
  MUSTER_ASSIGN_OR_RETURN(const auto all,
                          op.AbortIfFailed(op.GatherToHost(own, "ExpertParallel::Create")));
  const std::vector<int>& ranks = op.spec().ranks;
  for (size_t r = 1; r < all.size(); ++r) {
    if (all[r].settings.view() == all[0].settings.view()) continue;
    return InvalidArgument("rank ", ranks[r], " has ", all[r].settings.view(), ", but rank ",
                           ranks[0], " has ", all[0].settings.view());
  }
  for (size_t r = 0; r < all.size(); ++r) {
    if (all[r].code == StatusCode::kOk) continue;
    const auto same = [&](const Statement& other) {
      return other.problem.view() == all[r].problem.view();
    };
    const std::string where =
        std::ranges::all_of(all, same) ? "" : StrCat("on rank ", ranks[r], ": ");
    return Error(all[r].code, where, all[r].problem.view());
  }
  return {};
}

}  // namespace muster::internal
