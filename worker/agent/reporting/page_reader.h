#pragma once

#include <chrono>
#include <deque>
#include <string>
#include <vector>

#include "worker/agent/reporting/batcher.h"
#include "worker/agent/reporting/load_reader.h"

namespace muster::agent {

using Clock = std::chrono::steady_clock;

// Follows one worker's page. The worker can write anything there, so nothing on it is trusted.
class PageReader {
 public:
  static constexpr std::chrono::seconds kFrozenAfter{2};
  // How long a change of selection waits for the ops before it, which a GPU may still be running.
  static constexpr std::chrono::seconds kUnfinishedPatience{2};

  PageReader(Page& page, int rank) : page_(&page), rank_(rank) {}

  // Moves what is new into `batcher`, and brings the worker's progress in `status` up to date.
  void Read(Clock::time_point now, v1::WorkerStatus& status, Batcher& batcher);
  // After the last Read: counts the selected ops that the worker never finished as dropped.
  void Close(v1::WorkerStatus& status, Batcher& batcher);

  // A v1::OpSequences, for when the daemon wants to know why a job is stuck.
  std::string SerializeOpSequences() const;

  bool IsFrozen(Clock::time_point now) const {
    return heartbeat_ != 0 && now - heartbeat_changed_ >= kFrozenAfter;
  }

 private:
  using Progress = std::tuple<uint64_t, int64_t, int64_t, NameId, uint64_t>;

  static constexpr std::chrono::seconds kBusyAside{2};

  void ReadMismatch(v1::WorkerStatus& status) const;
  void ReadOpenPauses(Clock::time_point now, v1::WorkerStatus& status) const;
  void ReadProgress(Clock::time_point now, v1::WorkerStatus& status);
  void Acknowledge(Clock::time_point now, v1::WorkerStatus& status) const;
  void LearnNames(Batcher& batcher);
  v1::Op OpOf(const OpIdentity& identity, Batcher& batcher);
  void ReadSteps(v1::WorkerStatus& status, Batcher& batcher);
  void CountNanSteps(const StepRecord& record, v1::WorkerStatus& status);
  void DropUpTo(uint64_t total, Batcher& batcher);

  Page* page_;
  int rank_;
  std::vector<std::string> names_;
  uint64_t heartbeat_ = 0;
  Clock::time_point heartbeat_changed_;
  std::deque<uint64_t> recent_step_ns_;
  Progress progress_;
  Clock::time_point last_progress_;
  uint64_t work_ = 0;
  Clock::time_point last_work_;
  uint64_t num_ops_aside_ = 0;
  Clock::time_point last_op_aside_ = Clock::time_point::min();
  bool is_busy_aside_ = false;
  int64_t own_loss_until_ = 0;  // The step before which the observer can be expected to find one.
  bool has_reported_loss_ = false;
  int64_t num_nan_skips_ = 0;
  std::optional<AppliedSelection> applied_;
  Clock::time_point applied_at_;
  uint64_t num_recorded_ = 0;
  uint64_t num_dropped_ = 0;
  LoadReader loads_;
};

}  // namespace muster::agent
