#pragma once

#include <mutex>

#include "common/ops.h"
#include "worker/profiler/name_table.h"
#include "worker/profiler/op_timer.h"
#include "worker/profiler/selection_gate.h"
#include "worker/profiler/step_clock.h"

namespace muster::internal {

// Keeps a worker's page up to date, and follows the selection that the agent puts there.
// Thread-safe, and it never waits.
class Profiler {
 public:
  Profiler(Page& page, Device& device, std::unique_ptr<StepClock> steps);

  static NameId IdOf(Op op) { return kFirstOpId + static_cast<NameId>(op); }
  // Takes a lock only the first time that it sees `name`.
  [[gnu::always_inline]] NameId Intern(std::string_view name) {
    const int id = names_.Find(name);
    return id != NameTable::kAbsent ? id : InternSlowly(NameTable::Cut(name));
  }

  // Unless the op is selected, this takes no clock reading, event, lock or allocation.
  [[gnu::always_inline]] Region Begin(const OpIdentity& identity, uint64_t sequence, uint64_t bytes,
                                      bool asked_for, Stream stream) {
    const int64_t now_at = step();
    const uint64_t position = page_.num_notes.fetch_add(1, std::memory_order_relaxed);
    page_.notes[position % page_.notes.size()].WriteWords(
        OpNote{identity, now_at, sequence, bytes}.ToWords());
    if (!gate_.Selects(identity, asked_for)) return {};
    return timer_.Begin({identity, now_at, bytes}, stream);
  }

  int64_t step() const { return page_.step.load(std::memory_order_relaxed); }
  StepClock& steps() { return *steps_; }
  Status EndStep(int64_t completed_steps, Stream stream);

  // For the background thread. Fails if the device has hung or failed.
  Status Poll(std::chrono::milliseconds op_timeout);
  // For closing. Publishes what the device has finished, and returns whether that was everything.
  bool Collect();
  void DropUnfinished() { timer_.DropUnfinished(); }

 private:
  static constexpr NameId kOverflowId = 1;  // Stands for every name that the table has no room for.
  static constexpr NameId kFirstOpId = 2;

  NameId InternSlowly(std::string_view name);
  // Applies a new selection if it is due, and tells the page. Needs the lock.
  void FollowSelection(Clock::time_point now);

  Page& page_;
  OpTimer timer_;
  std::unique_ptr<StepClock> steps_;

  std::mutex mutex_;  // Guards changes to what follows.
  NameTable names_;
  SelectionGate gate_;
  bool has_stepped_ = false;
  AppliedSelection applied_ = {};
  uint64_t applied_version_ = 0;  // Of the page's mailbox.
};

}  // namespace muster::internal
