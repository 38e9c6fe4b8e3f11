#include "worker/profiler/profiler.h"

namespace muster::internal {

Profiler::Profiler(Page& page, Device& device, std::unique_ptr<StepClock> steps)
    : page_(page), timer_(page, device), steps_(std::move(steps)), names_(page) {
  Intern("");
  Intern("(other)");
  for (const std::string_view op : kOpNames) Intern(op);
  FollowSelection(Clock::now());
}

NameId Profiler::InternSlowly(std::string_view name) {
  if (names_.Find(name) == NameTable::kAbsent && !names_.full()) {
    const std::lock_guard lock(mutex_);
    if (names_.Find(name) == NameTable::kAbsent && !names_.full()) {
      gate_.AddName(name);  // Before any thread can find the id.
      names_.Add(name);
    }
  }
  const int id = names_.Find(name);
  return id != NameTable::kAbsent ? id : kOverflowId;
}

Status Profiler::EndStep(int64_t completed_steps, Stream stream) {
  const Clock::time_point now = Clock::now();
  MUSTER_RETURN_IF_ERROR(steps_->EndStep(completed_steps - 1, now, stream));
  const std::lock_guard lock(mutex_);
  has_stepped_ = true;
  page_.step.store(completed_steps, std::memory_order_relaxed);
  gate_.BeginStep(completed_steps, now);
  FollowSelection(now);
  return {};
}

Status Profiler::Poll(std::chrono::milliseconds op_timeout) {
  const Clock::time_point now = Clock::now();
  if (const std::lock_guard lock(mutex_); !has_stepped_) {
    // A trainer that marks no steps has no boundary to wait for.
    gate_.Refresh(now);
    FollowSelection(now);
  }
  timer_.Collect();
  return steps_->Collect(now, op_timeout).status();
}

bool Profiler::Collect() {
  const Result<bool> steps = steps_->Collect(Clock::now(), std::chrono::hours(1));
  return timer_.Collect() && (!steps.ok() || *steps);
}

void Profiler::FollowSelection(Clock::time_point now) {
  if (gate_.is_window_over() && std::exchange(applied_.window_over, 1) == 0) {
    page_.applied.Write(applied_);
  }
  const uint64_t version = page_.selection.version();
  if (version == applied_version_) return;
  const std::optional<Selection> selection = page_.selection.Read();
  // A write that overlapped these reads is picked up next time.
  if (!selection || page_.selection.version() != version) return;
  if (has_stepped_ && step() < selection->target_step) return;
  applied_version_ = version;
  gate_.Apply(*selection, step(), now);
  page_.applied.Write(applied_ = {selection->revision, step()});
}

}  // namespace muster::internal
