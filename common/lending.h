// Plans which experts are lent to which ranks for one dispatch.
//
// A layer takes as long as its busiest rank. That rank can lend a copy of an expert to a spare slot
// of an idler one, which then takes some of the expert's rows. The plan is a pure function, in
// integers, of counts that every rank has. So all ranks reach the same one with no message.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace muster {

struct Loan {
  bool operator==(const Loan&) const = default;

  int32_t expert;
  int32_t borrower;  // Never the expert's owner, and never twice for one expert.
  int32_t slot;      // Among the borrower's spare ones. Those in use come first.
  int64_t rows;      // That the borrower takes. Never 0.
};

struct LendingTerms {
  std::span<const int32_t> host_of;  // For each rank. Ranks own equal, consecutive shares.
  int32_t spare_experts = 0;         // On each rank.
  int32_t alignment = 1;             // Each block of rows is padded to a multiple.
  // What a loan costs its two ranks, as the number of rows that take as long.
  int64_t cost_inside_host = 0;
  int64_t cost_between_hosts = 0;
  int64_t fixed_cost = 0;  // What every rank pays once, if anything is lent.
};

// Returns loans by expert and then by borrower. There are none unless they take more rows off the
// busiest rank than they cost any rank, and none between hosts unless that gains more still.
std::vector<Loan> PlanLoans(std::span<const int64_t> rows_per_expert, const LendingTerms& terms);

// Each rank's rows, without padding, once `loans` are made.
std::vector<int64_t> RowsPerRank(std::span<const int64_t> rows_per_expert, int num_ranks,
                                 std::span<const Loan> loans = {});

}  // namespace muster
