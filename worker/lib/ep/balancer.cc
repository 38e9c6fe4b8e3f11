#include "worker/lib/ep/balancer.h"

#include <cstring>

#include "worker/lib/ep/lending_terms.h"

namespace muster::internal {
namespace {

int32_t MostBorrowers(std::span<const Loan> loans) {
  int32_t most = 0;
  int32_t run = 0;
  for (size_t i = 0; i < loans.size(); ++i) {
    run = i > 0 && loans[i].expert == loans[i - 1].expert ? run + 1 : 1;
    most = std::max(most, run);
  }
  return most;
}

// As Lending::returns.
void LinkReturns(std::span<const Loan> lent, std::span<kernels::Link> links, int32_t share,
                 int32_t most_borrowers) {
  std::ranges::fill(links, kernels::Link::None());
  for (int32_t i = 0; i < std::ssize(lent); ++i) {
    size_t place = size_t{1} * (lent[i].expert % share) * most_borrowers;
    while (!links[place].is_none()) ++place;
    links[place] = kernels::Link::ToRow(i);
  }
}

}  // namespace

Result<Balancer> Balancer::Create(const Operation& op, const ExpertParallelOptions& options,
                                  const kernels::Placement& placement) {
  Balancer balancer(placement, LendingTermsOf(op, options));
  if (options.spare_experts == 0) return balancer;
  Parts parts = {};
  const int64_t num_ranks = placement.num_ranks;
  const size_t bytes = balancer.LayOut(parts, num_ranks * options.spare_experts, num_ranks).bytes();
  MUSTER_ASSIGN_OR_RETURN(balancer.pinned_, op.device().AllocatePinned(bytes));
  std::memset(balancer.pinned_.get(), 0, bytes);
  MUSTER_ASSIGN_OR_RETURN(balancer.uploaded_, op.device().NewEvent(Device::EventKind::kMarker));
  return balancer;
}

Arena Balancer::LayOut(Parts& parts, int64_t num_loans, int64_t most_borrowers) const {
  parts.counts.bytes_per_rank =
      kernels::CountTable::BytesPerRank(WithSpares(placement_, terms_.spare_experts));
  Arena arena;
  arena.AddBytes(parts.counts.data, parts.counts.bytes_per_rank * placement_.num_ranks);
  arena.Add(parts.first_share, placement_.num_experts + 1);
  arena.Add(parts.shares, num_loans);
  arena.Add(parts.returns, placement_.experts_per_rank() * most_borrowers);
  return arena;
}

Status Balancer::FollowLastUpload(const Operation& op) {
  const Stream last = std::exchange(upload_stream_, std::nullopt).value_or(op.stream());
  return last != op.stream() ? uploaded_->Precede(op.stream()) : Status();
}

Result<Balancer::Tables> Balancer::Upload(const Operation& op, const kernels::CountTable& counts,
                                          Lending& lending) {
  const int32_t share = placement_.experts_per_rank();
  const std::span<const Loan> lent = lending.MadeBy(placement_.rank);
  lending.most_borrowers = MostBorrowers(lent);
  Parts parts = {};
  const Arena arena = LayOut(parts, std::ssize(lending.loans), lending.most_borrowers);

  arena.Assign(pinned_.get());
  const kernels::CountTable on_host = parts.counts;
  kernels::SplitRows({placement_, terms_.spare_experts, counts, lending.loans, parts.counts,
                      parts.first_share, parts.shares});
  LinkReturns(lent, {parts.returns, size_t{1} * share * lending.most_borrowers}, share,
              lending.most_borrowers);

  MUSTER_ASSIGN_OR_RETURN(lending.memory, arena.Allocate(op));
  MUSTER_RETURN_IF_ERROR(op.Copy(lending.memory.get(), pinned_.get(), arena.bytes()));
  MUSTER_RETURN_IF_ERROR(uploaded_->Record(op.stream()));
  upload_stream_ = op.stream();
  lending.returns = parts.returns;
  return Tables{on_host, parts.counts, parts.first_share, parts.shares};
}

}  // namespace muster::internal
