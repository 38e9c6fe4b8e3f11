#include "kernels/dispatch/split.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace muster::kernels {
namespace {

class Splitter {
 public:
  explicit Splitter(const SplitRowsArgs& args)
      : args_(args),
        blocks_(WithSpares(args.placement, args.spare_experts)),
        share_(args.placement.experts_per_rank()),
        unclaimed_(blocks_.num_ranks),
        tokens_for_host_(blocks_.hosts.count) {}

  void Run() {
    for (int32_t source = 0; source < blocks_.num_ranks; ++source) CopyCounts(source);
    const std::span<const Loan> loans = args_.loans;
    size_t next = 0;
    for (int32_t expert = 0; expert <= args_.placement.num_experts; ++expert) {
      const size_t first = next;
      args_.first_share[expert] = static_cast<int32_t>(first);
      while (next < loans.size() && loans[next].expert == expert) ++next;
      if (next > first) Split(loans.subspan(first, next - first), args_.shares + first);
    }
    for (int32_t source = 0; source < blocks_.num_ranks; ++source) BoundTokens(source);
  }

 private:
  // One of an expert's blocks, and the rows that it has yet to find.
  struct Claim {
    int32_t rank;
    int32_t block;
    int64_t rows;
  };

  // As they would be if nothing were lent.
  void CopyCounts(int32_t source) const {
    const int32_t* from = args_.counts.bins(source);
    int32_t* to = args_.by_block.bins(source);
    std::fill_n(to, blocks_.num_experts, 0);
    for (int32_t rank = 0; rank < blocks_.num_ranks; ++rank) {
      for (int32_t local = 0; local < share_; ++local) to[local] = *from++;
      to += blocks_.experts_per_rank();
    }
    std::copy_n(from, blocks_.num_bins() - blocks_.num_experts, to);
  }

  // For the loans of one expert.
  void Split(std::span<const Loan> loans, Share* shares) {
    const int32_t expert = loans[0].expert;
    const int32_t owner = args_.placement.OwnerOf(expert);
    Claim home = {owner, expert + owner * args_.spare_experts, 0};
    for (int32_t source = 0; source < blocks_.num_ranks; ++source) {
      home.rows += unclaimed_[source] = args_.counts.bins(source)[expert];
    }
    claims_.assign(1, home);
    for (const Loan& loan : loans) {
      const int32_t first_spare = loan.borrower * blocks_.experts_per_rank() + share_;
      claims_.push_back({loan.borrower, first_spare + loan.slot, loan.rows});
      claims_[0].rows -= loan.rows;
    }

    const Hosts& hosts = blocks_.hosts;
    for (Claim& claim : claims_) Take(claim, claim.rank);
    for (Claim& claim : claims_) {
      const int32_t host = hosts.HostOf(claim.rank);
      for (int32_t i = 0; hosts.count > 1 && i < hosts.SizeOf(host); ++i) {
        Take(claim, hosts.MemberOf(host, i));
      }
    }
    int32_t source = 0;
    int32_t end = 0;
    for (Claim& claim : std::span(claims_).subspan(1)) {  // The owner keeps the rest.
      for (Take(claim, source); claim.rows > 0; Take(claim, source)) ++source;
      end += args_.by_block.bins(blocks_.rank)[claim.block];
      *shares++ = {end, claim.block};
    }
  }

  // Each slot that moves may be a token more for its new rank, and for its new host.
  void Take(Claim& claim, int32_t source) {
    const auto rows = static_cast<int32_t>(std::min<int64_t>(claim.rows, unclaimed_[source]));
    claim.rows -= rows;
    unclaimed_[source] -= rows;
    const Claim& home = claims_[0];
    if (rows == 0 || &claim == &home) return;
    int32_t* bins = args_.by_block.bins(source);
    bins[home.block] -= rows;
    bins[claim.block] += rows;
    bins[blocks_.BinOfRank(claim.rank)] += rows;
    if (!blocks_.hosts.AreTogether(claim.rank, home.rank)) {
      bins[blocks_.BinOfHost(blocks_.hosts.HostOf(claim.rank))] += rows;
    }
  }

  // No lane has more tokens than slots, or than its source has.
  void BoundTokens(int32_t source) {
    int32_t* bins = args_.by_block.bins(source);
    const auto num_tokens = static_cast<int32_t>(args_.counts.header(source).arguments.num_tokens);
    std::ranges::fill(tokens_for_host_, 0);
    const int32_t* block = bins;
    for (int32_t rank = 0; rank < blocks_.num_ranks; ++rank) {
      int32_t slots = 0;
      for (int32_t i = 0; i < share_ + args_.spare_experts; ++i) slots += *block++;
      int32_t& tokens = bins[blocks_.BinOfRank(rank)];
      tokens = std::min({tokens, slots, num_tokens});
      tokens_for_host_[blocks_.hosts.HostOf(rank)] += tokens;
    }
    for (int32_t host = 0; blocks_.hosts.count > 1 && host < blocks_.hosts.count; ++host) {
      int32_t& tokens = bins[blocks_.BinOfHost(host)];
      tokens = std::min({tokens, tokens_for_host_[host], num_tokens});
    }
  }

  const SplitRowsArgs& args_;
  const Placement blocks_;
  const int32_t share_;
  std::vector<Claim> claims_;       // Of the expert that is being split. The first is its owner's.
  std::vector<int32_t> unclaimed_;  // Of its rows, by source.
  std::vector<int32_t> tokens_for_host_;
};

}  // namespace

void SplitRows(const SplitRowsArgs& args) { Splitter(args).Run(); }

}  // namespace muster::kernels
