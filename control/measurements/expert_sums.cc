#include "control/measurements/expert_sums.h"

#include <algorithm>

#include "common/limits.h"
#include "common/name.h"
#include "common/what_if.h"

namespace muster {
namespace {

// Sums stop here, so that a whole layer's cannot overflow.
constexpr uint64_t kMostRows = INT64_MAX / kMaxExpertsPerLayer;

using Counts = google::protobuf::RepeatedField<uint64_t>;

uint64_t Plus(uint64_t sum, uint64_t rows) { return sum + std::min(rows, kMostRows - sum); }

template <typename Sums>
void AddFrom(int first, const Counts& counts, Sums& sums) {
  for (int i = 0; i < counts.size(); ++i) sums[first + i] = Plus(sums[first + i], counts[i]);
}

void AddDispatches(const v1::DispatchSums& more, v1::DispatchSums& sums) {
  if (more.count() > 0) sums.set_spare_experts(more.spare_experts());
  sums.set_count(Plus(sums.count(), more.count()));
  sums.set_loans(Plus(sums.loans(), more.loans()));
  sums.set_rows(Plus(sums.rows(), more.rows()));
  sums.set_busiest_rows_before(Plus(sums.busiest_rows_before(), more.busiest_rows_before()));
  sums.set_busiest_rows_after(Plus(sums.busiest_rows_after(), more.busiest_rows_after()));
  sums.set_tried_rows(Plus(sums.tried_rows(), more.tried_rows()));
  sums.mutable_tried_busiest_rows()->Resize(kTriedSpareExperts.size(), 0);
  AddFrom(0, more.tried_busiest_rows(), *sums.mutable_tried_busiest_rows());
}

// Copies all but the zeros at either end, and returns the index of the first.
int32_t CopyTrimmed(const std::vector<uint64_t>& sums, Counts& counts) {
  auto begin = sums.begin();
  auto end = sums.end();
  while (begin != end && *std::prev(end) == 0) --end;
  while (begin != end && *begin == 0) ++begin;
  counts.Assign(begin, end);
  return static_cast<int32_t>(begin - sums.begin());
}

bool LiesWithin(int size, int first, const Counts& counts) {
  return first >= 0 && counts.size() <= size - first;
}

}  // namespace

bool IsWellFormed(const v1::ExpertLoad& load) {
  const int num_experts = load.num_experts();
  return load.layer().size() <= kMaxNameBytes && num_experts >= 1 &&
         num_experts <= kMaxExpertsPerLayer && load.num_ranks() >= 0 &&
         num_experts % std::max(load.num_ranks(), 1) == 0 &&
         LiesWithin(num_experts, load.first_expert(), load.rows()) &&
         LiesWithin(load.num_ranks(), load.first_rank(), load.rows_after_lending()) &&
         LiesWithin(kTriedSpareExperts.size(), 0, load.dispatches().tried_busiest_rows()) &&
         load.dispatches().spare_experts() >= 0;
}

bool ExpertSums::Add(const v1::ExpertLoad& load) {
  Key key = Key::Of(load);
  auto layer = layers_.find(key);
  if (layer == layers_.end()) {
    if (layers_.size() == kMaxLoadLayers || num_experts_ + key.num_experts > kMaxLoadExperts) {
      return false;
    }
    num_experts_ += load.num_experts();
    Sum zeros = {.rows = std::vector<uint64_t>(key.num_experts),
                 .rows_after_lending = std::vector<uint64_t>(key.num_ranks)};
    layer = layers_.emplace(std::move(key), std::move(zeros)).first;
  }
  Sum& sum = layer->second;
  AddFrom(load.first_expert(), load.rows(), sum.rows);
  sum.dropped = Plus(sum.dropped, load.dropped());
  AddDispatches(load.dispatches(), sum.dispatches);
  AddFrom(load.first_rank(), load.rows_after_lending(), sum.rows_after_lending);
  return true;
}

v1::ExpertLoad ExpertSums::ToMessage(const Key& key) const {
  const Sum& sum = layers_.at(key);
  v1::ExpertLoad load;
  load.set_layer(key.name);
  load.set_num_experts(key.num_experts);
  load.set_num_ranks(key.num_ranks);
  load.set_first_expert(CopyTrimmed(sum.rows, *load.mutable_rows()));
  load.set_dropped(sum.dropped);
  *load.mutable_dispatches() = sum.dispatches;
  load.set_first_rank(CopyTrimmed(sum.rows_after_lending, *load.mutable_rows_after_lending()));
  return load;
}

v1::ExpertLoad ExpertSums::Take() {
  v1::ExpertLoad load = ToMessage(layers_.begin()->first);
  layers_.erase(layers_.begin());
  num_experts_ -= load.num_experts();
  return load;
}

}  // namespace muster
