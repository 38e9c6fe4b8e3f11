#include "control/measurements/balancing.h"

#include "common/lending.h"
#include "common/what_if.h"

namespace muster {
namespace {

// From the rows of the busiest ranks, and those of all ranks.
template <typename Message>
void SetEffect(uint64_t before, uint64_t after, uint64_t rows, int num_ranks, Message& message) {
  if (before == 0 || rows == 0) return;
  const double mean = static_cast<double>(rows) / num_ranks;
  message.set_imbalance_before(static_cast<double>(before) / mean);
  message.set_imbalance_after(static_cast<double>(after) / mean);
  message.set_gain(1 - static_cast<double>(after) / static_cast<double>(before));
}

}  // namespace

Balancing DescribeBalancing(const ExpertSums::Sum& sum) {
  const v1::DispatchSums& sums = sum.dispatches;
  Balancing balancing;
  balancing.set_spare_experts(sums.spare_experts());
  balancing.set_dispatches(sums.count());
  balancing.set_loans(sums.loans());
  balancing.set_busiest_rows_before(sums.busiest_rows_before());
  balancing.set_busiest_rows_after(sums.busiest_rows_after());
  balancing.mutable_rows_per_rank()->Assign(sum.rows_after_lending.begin(),
                                            sum.rows_after_lending.end());
  SetEffect(sums.busiest_rows_before(), sums.busiest_rows_after(), sums.rows(),
            balancing.rows_per_rank_size(), balancing);
  return balancing;
}

std::vector<WhatIf> DescribeWhatIf(const v1::DispatchSums& sums, int num_ranks) {
  if (sums.spare_experts() > 0 || sums.tried_rows() == 0) return {};
  std::vector<WhatIf> all;
  for (int i = 1; i < sums.tried_busiest_rows_size(); ++i) {
    WhatIf& what_if = all.emplace_back();
    what_if.set_spare_experts(kTriedSpareExperts[i]);
    SetEffect(sums.tried_busiest_rows(0), sums.tried_busiest_rows(i), sums.tried_rows(), num_ranks,
              what_if);
  }
  return all;
}

std::vector<WhatIf> WhatIfFromTotals(const v1::GetExpertsResponse::Layer& layer) {
  const int num_ranks = layer.rows_per_rank_size();
  if (num_ranks < 2 || layer.rows_per_expert_size() < num_ranks) return {};
  const std::vector<int64_t> rows(layer.rows_per_expert().begin(), layer.rows_per_expert().end());
  const std::vector<int32_t> host_of(num_ranks);
  v1::DispatchSums sums;
  sums.set_tried_rows(layer.rows());
  for (const int64_t busiest : BusiestWithSpareExperts(rows, {host_of})) {
    sums.add_tried_busiest_rows(busiest);
  }
  return DescribeWhatIf(sums, num_ranks);
}

}  // namespace muster
