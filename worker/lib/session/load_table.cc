#include "worker/lib/session/load_table.h"

#include <cstring>

#include "worker/lib/session/operation.h"

namespace muster::internal {
namespace {

// A group can keep its session's table alive beside the next session's, on the same page.
std::mutex adding_layer;

// Returns whether the page has `layer`. `place` becomes its own, or else the first free one.
bool LocateLayer(const Page& page, const ExpertLayer* layer, LoadTable::Place& place) {
  place = {};
  for (const ExpertLayer& known : std::span(page.expert_layers).first(page.num_expert_layers)) {
    if (layer != nullptr && std::memcmp(&known, layer, sizeof(known)) == 0) return true;
    place = {place.index + 1, place.offset + known.num_counters()};
  }
  return false;
}

Status CheckIntegers(std::string_view name, const TensorView& view) {
  MUSTER_RETURN_IF_ERROR(CheckView(name, view));
  if (view.dtype == DType::kInt32 || view.dtype == DType::kInt64) return {};
  return InvalidArgument(name, " is ", Describe(view), " but must be int32 or int64");
}

Status CheckNotNegative(const kernels::CountReportedRows& counted, int64_t num_experts) {
  for (int64_t expert = 0; expert < num_experts; ++expert) {
    if (const int64_t count = counted.rows.AsInt(expert); count < 0) {
      return InvalidArgument("counts[", expert, "] is ", count, " but must be 0 or more");
    }
  }
  if (counted.dropped.data == nullptr || counted.dropped.AsInt(0) >= 0) return {};
  return InvalidArgument("dropped is ", counted.dropped.AsInt(0), " but must be 0 or more");
}

}  // namespace

Result<std::unique_ptr<LoadTable>> LoadTable::Create(Page& page, Device& device) {
  Buffer mirror;
  if (device.is_async()) {
    // All of it now: pinning waits for the GPU, and a layer's first report may be under capture.
    MUSTER_ASSIGN_OR_RETURN(mirror, device.AllocatePinned(sizeof(page.expert_counters)));
    std::memset(mirror.get(), 0, sizeof(page.expert_counters));
  }
  return std::make_unique<LoadTable>(page, device, std::move(mirror));
}

LoadTable::LoadTable(Page& page, Device& device, Buffer mirror)
    : page_(page),
      device_(device),
      mirror_(std::move(mirror)),
      collected_(mirror_ != nullptr ? kMaxExpertCounters : 0) {}

std::optional<LoadTable::Place> LoadTable::Find(const ExpertLayer& layer) {
  Place place;
  if (LocateLayer(page_, &layer, place)) return place;
  const std::lock_guard lock(adding_layer);
  if (LocateLayer(page_, &layer, place)) return place;
  if (place.index == kMaxExpertLayers || layer.num_experts > kMaxExpertsPerLayer ||
      place.offset + layer.num_counters() > kMaxExpertCounters) {
    return std::nullopt;
  }
  page_.expert_layers[place.index] = layer;
  ++page_.num_expert_layers;
  return place;
}

std::string LoadTable::NextDefaultName() { return StrCat("unnamed", page_.num_unnamed_layers++); }

kernels::LoadTotals LoadTable::ForHost(std::optional<Place> place) {
  if (place) return {&page_.expert_counters[place->offset]};
  page_.num_lost_loads.fetch_add(1, std::memory_order_relaxed);
  return {};
}

kernels::LoadTotals LoadTable::ForDevice(std::optional<Place> place) {
  if (!place || mirror_ == nullptr) return ForHost(place);
  is_mirror_used_.store(true, std::memory_order_relaxed);
  return {static_cast<uint64_t*>(mirror_.get()) + place->offset};
}

void LoadTable::Collect() {
  if (!is_mirror_used_) return;
  Place end;
  LocateLayer(page_, nullptr, end);
  auto* const mirror = static_cast<uint64_t*>(mirror_.get());
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < end.offset; ++i) {
    const uint64_t total = std::atomic_ref(mirror[i]).load(std::memory_order_relaxed);
    if (total == collected_[i]) continue;
    std::atomic_ref(page_.expert_counters[i]) += total - std::exchange(collected_[i], total);
  }
}

Status LoadTable::Report(std::string_view name, std::span<const int64_t> counts, int64_t dropped) {
  return Add(name, std::ssize(counts), {{counts.data(), DType::kInt64}, {&dropped, DType::kInt64}},
             /*is_on_host=*/true, nullptr);
}

Status LoadTable::Report(std::string_view name, const TensorView& counts, const TensorView& dropped,
                         Stream stream) {
  MUSTER_RETURN_IF_ERROR(CheckIntegers("counts", counts));
  if (counts.cols != 1) {
    return InvalidArgument("counts is ", Describe(counts), " but must be a vector");
  }
  kernels::CountReportedRows counted = {{counts.data, counts.dtype}};
  if (dropped.size() != 0) {
    MUSTER_RETURN_IF_ERROR(CheckIntegers("dropped", dropped));
    if (dropped.size() != 1) {
      return InvalidArgument("dropped is ", Describe(dropped), " but must be one number");
    }
    counted.dropped = {dropped.data, dropped.dtype};
  }
  return Add(name, counts.rows, counted, !device_.is_async(), stream);
}

Status LoadTable::Add(std::string_view name, int64_t num_experts,
                      kernels::CountReportedRows counted, bool is_on_host, Stream stream) {
  if (name.empty()) return InvalidArgument("the layer's name is empty");
  if (num_experts < 1 || num_experts > kMaxExpertsPerLayer) {
    return InvalidArgument("counts has ", Plural(num_experts, "number"),
                           " but must have one for each of the layer's experts, from 1 to ",
                           kMaxExpertsPerLayer);
  }
  if (is_on_host) MUSTER_RETURN_IF_ERROR(CheckNotNegative(counted, num_experts));
  const auto size = static_cast<int32_t>(num_experts);
  const std::optional<Place> place =
      Find({.name = Name::From(name), .num_experts = size, .num_counted = size});
  if (is_on_host) {
    counted.totals = ForHost(place);
    for (int64_t expert = 0; expert < num_experts; ++expert) counted(expert);
    return {};
  }
  counted.totals = ForDevice(place);
  MUSTER_RETURN_IF_ERROR(device_.MakeCurrent());
  return device_.kernels().ForEach(num_experts, counted, stream);
}

}  // namespace muster::internal
