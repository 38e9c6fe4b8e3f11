#include "worker/ep/count_exchange.h"

#include <numeric>

namespace muster::internal {
namespace {

using kernels::CountHeader;
using kernels::CountTable;

constexpr int kMaxExperts = 1 << 16;
constexpr int kMaxAlignment = 1 << 16;
constexpr int64_t kMaxLinks = INT32_MAX - 1;  // Of slots or of rows on one rank.

// What all members must have been constructed with.
struct Agreement {
  int32_t num_experts;
  int32_t alignment;
};

Status CheckAgreement(std::span<const Agreement> all, const Membership& membership) {
  const auto [num_experts, alignment] = all[0];
  for (int r = 1; r < membership.size(); ++r) {
    if (all[r].num_experts != num_experts || all[r].alignment != alignment) {
      return InvalidArgument("rank ", membership.ranks[r], " has ", all[r].num_experts,
                             " experts and alignment ", all[r].alignment, ", but rank ",
                             membership.ranks[0], " has ", num_experts, " and ", alignment);
    }
  }
  if (num_experts < 1 || num_experts > kMaxExperts || num_experts % membership.size() != 0) {
    return InvalidArgument("num_experts is ", num_experts,
                           " but must be a multiple of the group's ", "size, ", membership.size(),
                           ", from 1 to ", kMaxExperts);
  }
  if (alignment < 1 || alignment > kMaxAlignment) {
    return InvalidArgument("alignment is ", alignment, " but must be from 1 to ", kMaxAlignment);
  }
  return {};
}

Status CheckArguments(const TensorView& tokens, const TensorView& ids, const TensorView& weights) {
  MUSTER_RETURN_IF_ERROR(CheckView("tokens", tokens));
  MUSTER_RETURN_IF_ERROR(CheckView("expert_ids", ids));
  MUSTER_RETURN_IF_ERROR(CheckView("weights", weights));
  if (!IsFloat(tokens.dtype) || tokens.cols < 1) {
    return InvalidArgument("tokens is ", Describe(tokens),
                           " but must be bf16, fp16 or fp32, with a column or more");
  }
  if ((ids.dtype != DType::kInt32 && ids.dtype != DType::kInt64) || ids.rows != tokens.rows ||
      ids.cols < 1) {
    return InvalidArgument("expert_ids is ", Describe(ids), " but must be int32 or int64 [",
                           tokens.rows, ", K], with K of 1 or more");
  }
  if (ids.size() > kMaxLinks || ids.cols > kMaxLinks) {
    return InvalidArgument("expert_ids is ", Describe(ids), ", over ", kMaxLinks, " slots");
  }
  if (weights.dtype != DType::kFloat32 || weights.rows != ids.rows || weights.cols != ids.cols) {
    return InvalidArgument("weights is ", Describe(weights), " but must be ",
                           Describe({nullptr, DType::kFloat32, ids.rows, ids.cols}));
  }
  return {};
}

std::string DescribeShape(const CountHeader& header) {
  return StrCat(NameOf(header.dtype), " tokens of hidden size ", header.hidden, " with top-k ",
                header.top_k);
}

}  // namespace

Result<CountExchange> CountExchange::Create(const Operation& op,
                                            const ExpertParallelOptions& options) {
  const Membership& membership = op.membership();
  const size_t bytes = membership.size() * sizeof(Agreement);
  MUSTER_ASSIGN_OR_RETURN(auto event, op.device().NewEvent(Device::EventKind::kMarker));
  MUSTER_ASSIGN_OR_RETURN(const Buffer pinned, op.device().AllocatePinned(bytes));
  MUSTER_ASSIGN_OR_RETURN(const auto gathered, op.NewArray<Agreement>(membership.size()));
  const std::span all(static_cast<Agreement*>(pinned.get()), membership.size());
  all[0] = {options.num_experts, options.alignment};
  Agreement* own = gathered.get() + membership.rank;
  MUSTER_RETURN_IF_ERROR(op.Copy(own, all.data(), sizeof(Agreement)));
  // Pair by pair, because NCCL connects two ranks at their first message, and blocks the host then.
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int peer = 0; peer < membership.size(); ++peer) {
    if (peer == membership.rank) continue;
    sends.push_back({peer, own, sizeof(Agreement)});
    receives.push_back({peer, gathered.get() + peer, sizeof(Agreement)});
  }
  MUSTER_RETURN_IF_ERROR(op.Exchange(sends, receives));
  MUSTER_RETURN_IF_ERROR(op.Copy(all.data(), gathered.get(), bytes));
  MUSTER_RETURN_IF_ERROR(op.Synchronize(*event, "ExpertParallel::Create"));
  MUSTER_RETURN_IF_ERROR(CheckAgreement(all, membership));

  const kernels::Placement placement = {options.num_experts, membership.size(), membership.rank,
                                        options.alignment};
  MUSTER_ASSIGN_OR_RETURN(
      Buffer host_table,
      op.device().AllocatePinned(CountTable::BytesPerRank(placement) * placement.num_ranks));
  return CountExchange(placement, std::move(host_table), std::move(event));
}

Result<DraftPlan> CountExchange::Run(const Operation& op, const TensorView& tokens,
                                     const TensorView& expert_ids, const TensorView& weights) {
  // A rank with bad arguments still takes part, with no tokens, so that all ranks hear of them.
  kernels::Routes routes = {placement_, {}, 0, 1};
  CountHeader header = {tokens.cols, expert_ids.cols, tokens.dtype};
  if (const Status problem = CheckArguments(tokens, expert_ids, weights); problem.ok()) {
    routes = {placement_,
              {expert_ids.data, expert_ids.dtype},
              static_cast<int32_t>(expert_ids.rows),
              static_cast<int32_t>(expert_ids.cols)};
  } else {
    problem.message().copy(header.problem, sizeof(header.problem) - 1);
  }
  MUSTER_ASSIGN_OR_RETURN(const Counted counted, op.AbortIfFailed(Count(op, routes, header)));
  MUSTER_RETURN_IF_ERROR(Verdict(op.membership()));
  return op.AbortIfFailed(Link(op, routes, tokens, counted));
}

CountTable CountExchange::TableAt(const Buffer& buffer) const {
  return {buffer.get(), CountTable::BytesPerRank(placement_)};
}

Result<CountExchange::Counted> CountExchange::Count(const Operation& op,
                                                    const kernels::Routes& routes,
                                                    const CountHeader& header) {
  const size_t own_bytes = CountTable::BytesPerRank(placement_);
  const size_t all_bytes = own_bytes * placement_.num_ranks;
  Counted counted;
  MUSTER_ASSIGN_OR_RETURN(counted.table, op.NewBuffer(all_bytes));
  MUSTER_ASSIGN_OR_RETURN(counted.expert_ordinal, op.NewArray<int32_t>(routes.num_slots()));
  MUSTER_ASSIGN_OR_RETURN(counted.rank_ordinal, op.NewArray<int32_t>(routes.num_slots()));
  MUSTER_ASSIGN_OR_RETURN(const Buffer own, op.NewBuffer(own_bytes));
  MUSTER_ASSIGN_OR_RETURN(const Buffer workspace,
                          op.NewBuffer(op.kernels().CountWorkspaceBytes(routes)));
  MUSTER_RETURN_IF_ERROR(
      op.kernels().CountRoutes({routes, header, workspace.get(), TableAt(own),
                                counted.expert_ordinal.get(), counted.rank_ordinal.get()},
                               op.stream()));
  MUSTER_RETURN_IF_ERROR(op.AllGather(own.get(), counted.table.get(), own_bytes));
  MUSTER_RETURN_IF_ERROR(op.Copy(host_table_.get(), counted.table.get(), all_bytes));
  MUSTER_RETURN_IF_ERROR(op.Synchronize(*event_, "the count exchange of ep_dispatch"));
  return counted;
}

// Every rank has the same table, and so reaches the same verdict.
Status CountExchange::Verdict(const Membership& membership) const {
  const CountTable table = TableAt(host_table_);
  const CountHeader& first = table.header(0);
  for (int32_t r = 0; r < placement_.num_ranks; ++r) {
    const CountHeader& header = table.header(r);
    const auto refuse = [&](const auto&... why) {
      return InvalidArgument("dispatch on rank ", membership.ranks[r], ": ", why...);
    };
    if (header.problem[0] != '\0') {
      return refuse(
          std::string_view(header.problem, strnlen(header.problem, sizeof(header.problem))));
    }
    if (header.hidden != first.hidden || header.top_k != first.top_k ||
        header.dtype != first.dtype) {
      return refuse("it has ", DescribeShape(header), ", but rank ", membership.ranks[0], " has ",
                    DescribeShape(first));
    }
    if (header.bad_slot >= 0) {
      return refuse("expert_ids[", header.bad_slot / header.top_k, ", ",
                    header.bad_slot % header.top_k, "] is ", header.bad_id,
                    " but must be from 0 to ", placement_.num_experts - 1, ", or -1 to skip");
    }
    int64_t num_rows = 0;
    for (int32_t local = 0; local < placement_.experts_per_rank(); ++local) {
      num_rows += placement_.Padded(RowsFor(r * placement_.experts_per_rank() + local));
    }
    if (num_rows > kMaxLinks) return refuse("it would get ", num_rows, " rows, over ", kMaxLinks);
  }
  return {};
}

int64_t CountExchange::RowsFor(int32_t expert) const {
  const CountTable table = TableAt(host_table_);
  int64_t rows = 0;
  for (int32_t source = 0; source < placement_.num_ranks; ++source) {
    rows += table.bins(source)[expert];
  }
  return rows;
}

PlanState CountExchange::Size(const kernels::Routes& routes, const TensorView& tokens,
                              bool& padded) const {
  PlanState plan = {.top_k = routes.top_k, .hidden = tokens.cols, .dtype = tokens.dtype};
  const int32_t rank = placement_.rank;
  for (int32_t local = 0; local < placement_.experts_per_rank(); ++local) {
    const int64_t rows = RowsFor(rank * placement_.experts_per_rank() + local);
    plan.num_rows += plan.rows_per_expert.emplace_back(placement_.Padded(rows));
    padded |= plan.rows_per_expert.back() != rows;
  }
  const CountTable table = TableAt(host_table_);
  plan.own.num_tokens = routes.num_tokens;
  for (int32_t peer = 0; peer < placement_.num_ranks; ++peer) {
    const bool self = peer == rank;
    plan.num_sent +=
        plan.sent_to.emplace_back(self ? 0 : table.bins(rank)[placement_.BinOfRank(peer)]);
    plan.arrivals.num_tokens +=
        plan.received_from.emplace_back(self ? 0 : table.bins(peer)[placement_.BinOfRank(rank)]);
  }
  return plan;
}

Result<DraftPlan> CountExchange::Link(const Operation& op, const kernels::Routes& routes,
                                      const TensorView& tokens, const Counted& counted) const {
  bool padded = false;
  DraftPlan draft = {std::make_shared<PlanState>(Size(routes, tokens, padded))};
  PlanState& plan = *draft.plan;
  for (LinkSet* links : {&plan.own, &plan.arrivals}) {
    const int64_t num_slots = links->num_tokens * plan.top_k;
    MUSTER_ASSIGN_OR_RETURN(links->by_slot, op.NewArray<kernels::Link>(num_slots));
    MUSTER_ASSIGN_OR_RETURN(links->by_token, op.NewArray<kernels::Link>(num_slots));
  }
  const int64_t num_remote_slots = plan.num_sent * plan.top_k;
  MUSTER_ASSIGN_OR_RETURN(draft.remote_links, op.NewArray<kernels::Link>(num_remote_slots));
  MUSTER_ASSIGN_OR_RETURN(const auto num_rows, op.NewArray<int32_t>(placement_.num_experts));
  MUSTER_ASSIGN_OR_RETURN(const auto bin_start, op.NewArray<int32_t>(placement_.num_bins()));
  MUSTER_ASSIGN_OR_RETURN(const auto padding,
                          op.NewArray<kernels::RowRange>(placement_.experts_per_rank()));
  if (padded) plan.padding = padding;

  const CountTable table = TableAt(counted.table);
  const int64_t sent_to_lower_ranks =
      std::reduce(plan.sent_to.begin(), plan.sent_to.begin() + placement_.rank);
  MUSTER_RETURN_IF_ERROR(op.Fill(draft.remote_links.get(), kernels::kNoLinkByte,
                                 num_remote_slots * sizeof(kernels::Link)));
  MUSTER_RETURN_IF_ERROR(
      op.ForEach(placement_.num_experts,
                 kernels::TallyExperts{placement_, table, num_rows.get(), bin_start.get()}));
  MUSTER_RETURN_IF_ERROR(op.ForEach(
      placement_.num_bins(),
      kernels::PlaceBins{placement_, table, num_rows.get(), bin_start.get(), padding.get()}));
  MUSTER_RETURN_IF_ERROR(op.ForEach(
      routes.num_slots(),
      kernels::LinkSlots{routes, counted.expert_ordinal.get(), counted.rank_ordinal.get(),
                         bin_start.get(), plan.own.by_slot.get(), draft.remote_links.get()}));
  MUSTER_RETURN_IF_ERROR(op.ForEach(
      routes.num_tokens, kernels::OrderLinks{plan.own.by_slot.get(), plan.top_k,
                                             sent_to_lower_ranks, plan.own.by_token.get()}));
  return draft;
}

}  // namespace muster::internal
