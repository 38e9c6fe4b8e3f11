#include "common/what_if.h"

#include <algorithm>

#include "common/lending.h"

namespace muster {

TriedRows BusiestWithSpareExperts(std::span<const int64_t> rows_per_expert, LendingTerms terms) {
  const auto num_ranks = static_cast<int>(terms.host_of.size());
  TriedRows busiest = {};
  std::ranges::transform(kTriedSpareExperts, busiest.begin(), [&](int spare_experts) {
    terms.spare_experts = spare_experts;
    const std::vector<Loan> loans = PlanLoans(rows_per_expert, terms);
    return std::ranges::max(RowsPerRank(rows_per_expert, num_ranks, loans));
  });
  return busiest;
}

}  // namespace muster
