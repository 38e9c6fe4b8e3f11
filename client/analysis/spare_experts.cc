#include "client/analysis/spare_experts.h"

#include <algorithm>
#include <map>

namespace muster::client {
namespace {

LendingOutlook::Layer OutlookOf(const v1::GetExpertsResponse::Layer& layer) {
  const Balancing& balancing = layer.balancing();
  LendingOutlook::Layer outlook = {.lends = balancing.spare_experts() > 0 || balancing.loans() > 0,
                                   .what_if = {layer.what_if().begin(), layer.what_if().end()}};
  if (balancing.spare_experts() == 0 && outlook.what_if.empty()) {
    outlook.what_if = WhatIfFromTotals(layer);
    outlook.is_from_totals = !outlook.what_if.empty();
  }
  return outlook;
}

// Before any lending.
double BusiestRowsOf(const v1::GetExpertsResponse::Layer& layer) {
  if (layer.has_balancing()) return static_cast<double>(layer.balancing().busiest_rows_before());
  if (layer.rows_per_rank().empty()) return 0;
  return static_cast<double>(std::ranges::max(layer.rows_per_rank()));
}

}  // namespace

LendingOutlook LendingOutlook::Of(const v1::GetExpertsResponse& answer) {
  LendingOutlook outlook;
  outlook.layers.reserve(answer.layers_size());
  double busiest = 0;
  double saved = 0;
  std::map<int, double> would_save;  // By the number of spare experts.
  for (const v1::GetExpertsResponse::Layer& layer : answer.layers()) {
    outlook.layers.push_back(OutlookOf(layer));
    const double rows = BusiestRowsOf(layer);
    busiest += rows;
    saved += rows * layer.balancing().gain();
    for (const WhatIf& what_if : layer.what_if()) {
      would_save[what_if.spare_experts()] += rows * what_if.gain();
    }
  }
  busiest = std::max(busiest, 1.0);
  if (std::ranges::any_of(outlook.layers, &Layer::lends)) outlook.gain = saved / busiest;
  outlook.what_if.reserve(would_save.size());
  for (const auto& [spare_experts, rows] : would_save) {
    outlook.what_if.push_back({spare_experts, rows / busiest});
  }
  return outlook;
}

}  // namespace muster::client
