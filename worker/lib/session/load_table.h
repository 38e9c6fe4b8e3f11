#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "worker/ipc/page.h"
#include "worker/lib/device/device.h"

namespace muster::internal {

// Keeps the load on a worker's experts on its page. The host adds to the page itself. A GPU cannot
// reach it, and adds to a mirror in pinned memory instead. Thread-safe, and it never waits for the
// device or allocates once it is made.
class LoadTable {
 public:
  // Where a layer lies on the page.
  struct Place {
    size_t index = 0;
    size_t offset = 0;  // Of its first counter.
  };

  static Result<std::unique_ptr<LoadTable>> Create(Page& page, Device& device);
  LoadTable(Page& page, Device& device, Buffer mirror);

  // Nothing if there is no room for it.
  std::optional<Place> Find(const ExpertLayer& layer);
  // "unnamed0", "unnamed1" and so on. Ranks make their layers in the same order, so they agree.
  std::string NextDefaultName();

  // Where the host, or a kernel, adds one call's load. With no place, that load is noted as lost.
  kernels::LoadTotals ForHost(std::optional<Place> place);
  kernels::LoadTotals ForDevice(std::optional<Place> place);
  DispatchCounters<std::atomic<uint64_t>>& ForDispatches(Place place) {
    return page_.dispatch_counters[place.index];
  }
  // Moves what the GPU has added so far to the page.
  void Collect();

  // As Session::ReportExperts.
  Status Report(std::string_view name, std::span<const int64_t> counts, int64_t dropped);
  Status Report(std::string_view name, const TensorView& counts, const TensorView& dropped,
                Stream stream);

 private:
  Status Add(std::string_view name, int64_t num_experts, kernels::CountReportedRows counted,
             bool is_on_host, Stream stream);

  Page& page_;
  Device& device_;
  Buffer mirror_;  // Null on the CPU.
  std::atomic<bool> is_mirror_used_ = false;

  std::mutex mutex_;
  std::vector<uint64_t> collected_;  // The mirror as it was last read. Guarded by mutex_.
};

}  // namespace muster::internal
