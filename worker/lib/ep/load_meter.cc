#include "worker/lib/ep/load_meter.h"

#include <algorithm>
#include <numeric>

#include "worker/lib/ep/lending_terms.h"

namespace muster::internal {
namespace {

LoadTable* TableToAddTo(const Operation& op) {
  return op.is_recomputed() ? nullptr : op.group().runtime().loads();
}

// How many dispatches this one stands for in the sample, or 0 if it is left out. The first are all
// in it, and later ever fewer. Multiples of the golden ratio fall in step with no period, such as
// that of layers which share a name.
uint64_t WeightInSample(uint64_t dispatch_idx) {
  constexpr uint64_t kMostWeight = 32;
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const uint64_t weight = std::min(1 + dispatch_idx / kMostWeight, kMostWeight);
  return dispatch_idx * kGoldenRatio <= UINT64_MAX / weight ? weight : 0;
}

}  // namespace

LoadMeter::LoadMeter(const Operation& op, const ExpertParallelOptions& options)
    : terms_(LendingTermsOf(op, options)),
      could_lend_(options.spare_experts == 0 && options.engine == Engine::kMuster &&
                  op.spec().size() > 1) {
  LoadTable* loads = op.group().runtime().loads();
  if (loads == nullptr) return;
  const GroupSpec& spec = op.spec();
  const int32_t share = options.num_experts / spec.size();
  const std::string& name = options.name;
  place_ =
      loads->Find({Name::From(name.empty() ? loads->NextDefaultName() : name), options.num_experts,
                   spec.size(), spec.rank * share, share, options.spare_experts});
}

void LoadMeter::Add(const Operation& op, std::span<const int64_t> rows_per_expert,
                    std::span<const Loan> loans) const {
  LoadTable* loads = TableToAddTo(op);
  if (loads == nullptr) return;
  const kernels::LoadTotals totals = loads->ForHost(place_);
  if (!place_) return;
  const GroupSpec& spec = op.spec();
  const int64_t share = std::ssize(rows_per_expert) / spec.size();
  for (int64_t local = 0; local < share; ++local) {
    totals.AddRows(local, rows_per_expert[spec.rank * share + local]);
  }
  const std::vector<int64_t> after = RowsPerRank(rows_per_expert, spec.size(), loans);
  Counters& counters = loads->ForDispatches(*place_);
  counters.rows_after_lending += after[spec.rank];

  if (spec.rank != 0) return;  // Every member has the same figures.
  counters.loans += loans.size();
  counters.rows += std::reduce(after.begin(), after.end());
  counters.busiest_rows_before += std::ranges::max(RowsPerRank(rows_per_expert, spec.size()));
  counters.busiest_rows_after += std::ranges::max(after);
  const uint64_t weight = WeightInSample(counters.count++);
  if (could_lend_ && weight > 0) TrySpareExperts(rows_per_expert, weight, counters);
}

void LoadMeter::TrySpareExperts(std::span<const int64_t> rows_per_expert, uint64_t weight,
                                Counters& counters) const {
  const TriedRows busiest = BusiestWithSpareExperts(rows_per_expert, terms_);
  for (size_t i = 0; i < busiest.size(); ++i) counters.tried_busiest_rows[i] += weight * busiest[i];
  counters.tried_rows += weight * std::reduce(rows_per_expert.begin(), rows_per_expert.end());
}

kernels::LoadTotals LoadMeter::OnDevice(const Operation& op) const {
  LoadTable* loads = TableToAddTo(op);
  return loads != nullptr ? loads->ForDevice(place_) : kernels::LoadTotals();
}

}  // namespace muster::internal
