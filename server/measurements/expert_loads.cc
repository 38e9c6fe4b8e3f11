#include "server/measurements/expert_loads.h"

#include <numeric>
#include <span>

#include "control/measurements/balancing.h"

namespace muster::server {
namespace {

constexpr char kExpertLoadKind[] = "expert_load";
constexpr char kLostLoadKind[] = "expert_load_lost";  // It has one empty record, or none.

double MostOverMean(const google::protobuf::RepeatedField<uint64_t>& rows, uint64_t total) {
  if (rows.empty() || total == 0) return 0;
  return static_cast<double>(*std::max_element(rows.begin(), rows.end())) * rows.size() /
         static_cast<double>(total);
}

v1::GetExpertsResponse::Layer DescribeLayer(const std::string& name, const ExpertSums::Sum& sum,
                                            size_t num_ranks) {
  v1::GetExpertsResponse::Layer layer;
  layer.set_name(name);
  layer.mutable_rows_per_expert()->Assign(sum.rows.begin(), sum.rows.end());
  layer.set_rows(std::reduce(sum.rows.begin(), sum.rows.end()));
  layer.set_dropped(sum.dropped);
  if (sum.rows.size() % num_ranks == 0) {
    const size_t share = sum.rows.size() / num_ranks;
    for (size_t rank = 0; rank < num_ranks; ++rank) {
      const auto owned = std::span(sum.rows).subspan(rank * share, share);
      layer.add_rows_per_rank(std::reduce(owned.begin(), owned.end()));
    }
  }
  layer.set_imbalance(MostOverMean(layer.rows_per_rank(), layer.rows()));
  layer.set_expert_imbalance(MostOverMean(layer.rows_per_expert(), layer.rows()));
  if (sum.dispatches.count() > 0) *layer.mutable_balancing() = DescribeBalancing(sum);
  for (WhatIf& what_if : DescribeWhatIf(sum.dispatches, static_cast<int>(num_ranks))) {
    *layer.add_what_if() = std::move(what_if);
  }
  return layer;
}

}  // namespace

absl::Status ExpertLoads::Load(const Records& records) {
  is_incomplete_ = !records.OfKind(kLostLoadKind).empty();
  const auto add = [&](const std::string&, const v1::ExpertLoad& load) {
    is_incomplete_ |= !IsWellFormed(load) || !sums_.Add(load);
  };
  return records.ForEach<v1::ExpertLoad>(kExpertLoadKind, add);
}

void ExpertLoads::Save(Changes& changes) {
  changes.Append(std::exchange(unsaved_, {}));
  for (const ExpertSums::Key& key : std::exchange(unsaved_layers_, {})) {
    changes.Put(kExpertLoadKind, StrCat(key.num_experts, "/", key.num_ranks, "/", key.name),
                sums_.ToMessage(key));
  }
}

void ExpertLoads::Add(const v1::Batch& batch) {
  if (batch.lacks_expert_loads()) MarkIncomplete();
  for (const v1::ExpertLoad& load : batch.expert_loads()) {
    if (sums_.Add(load)) {
      unsaved_layers_.insert(ExpertSums::Key::Of(load));
    } else {
      MarkIncomplete();
    }
  }
}

void ExpertLoads::Clear() {
  *this = {};
  for (const char* kind : {kExpertLoadKind, kLostLoadKind}) unsaved_.EraseAll(kind);
}

absl::StatusOr<v1::GetExpertsResponse> ExpertLoads::Describe(const v1::GetExpertsRequest& request,
                                                             const Membership& membership) const {
  v1::GetExpertsResponse response;
  response.set_incomplete(is_incomplete_);
  for (const auto& [key, sum] : sums_.layers()) {
    if (!request.layer().empty() && key.name != request.layer()) continue;
    const int num_ranks = key.num_ranks > 0 ? key.num_ranks : membership.layout().size(Axis::kEp);
    *response.add_layers() = DescribeLayer(key.name, sum, num_ranks);
  }
  if (response.layers().empty() && !request.layer().empty()) {
    return absl::NotFoundError(StrCat("no layer named '", Printable(request.layer().substr(0, 80)),
                                      "' has any load; `muster experts` lists those that have"));
  }
  auto& layers = *response.mutable_layers();
  std::sort(layers.pointer_begin(), layers.pointer_end(), [](const auto* a, const auto* b) {
    if (a->name() != b->name()) return NaturalLess(a->name(), b->name());
    return std::pair(a->rows_per_expert_size(), a->rows_per_rank_size()) <
           std::pair(b->rows_per_expert_size(), b->rows_per_rank_size());
  });
  return response;
}

void ExpertLoads::MarkIncomplete() {
  if (!std::exchange(is_incomplete_, true)) unsaved_.Put(kLostLoadKind, "", "");
}

}  // namespace muster::server
