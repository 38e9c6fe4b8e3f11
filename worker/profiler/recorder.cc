#include "worker/profiler/recorder.h"

#include <utility>

namespace muster::internal {

Recorder::Recorder(Page& page, int rank) : page_(page), tools_(page, rank), names_(page) {
  Intern("");
  Intern("(other)");
  for (const std::string_view op : kOpNames) Intern(op);
  ApplyIfDue(Clock::now());
}

NameId Recorder::InternSlowly(std::string_view name) {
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

uint64_t Recorder::Advance(Lane& lane, const OpIdentity& identity, uint64_t position) const {
  LaneMark mark = {};
  mark.op = identity.op - kFirstOpId;
  mark.group = identity.group;
  mark.step = step() & LaneMark::kMask;
  mark.note = position & LaneMark::kMask;
  const uint64_t sequence = lane.sequence.fetch_add(1, std::memory_order_relaxed) + 1;
  lane.latest[sequence % lane.latest.size()].store(std::bit_cast<uint64_t>(mark),
                                                   std::memory_order_relaxed);
  return sequence;
}

TimingRecord Recorder::OpenRecord(TimingRecord record) {
  if (record.is_only_sampled == 0) page_.num_selected.fetch_add(1, std::memory_order_relaxed);
  if (record.is_sampled != 0) ops_to_sample_.fetch_sub(1, std::memory_order_relaxed);
  record.begin_ns = std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
  return record;
}

void Recorder::Publish(const TimingRecord& record) {
  const std::lock_guard lock(queue_mutex_);
  if (!page_.timings.Push(record)) Drop(record);
}

void Recorder::Publish(const StepRecord& record) {
  const std::lock_guard lock(queue_mutex_);
  page_.steps.Push(record);
}

void Recorder::EndStep(Stepper by, int64_t completed_steps, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  if (by < stepper_) return;
  const bool has_ended_already = stepper_.exchange(by) == Stepper::kObserver &&
                                 by == Stepper::kSession && completed_steps == step();
  if (has_ended_already) return;
  page_.step.store(completed_steps, std::memory_order_relaxed);
  gate_.BeginStep(completed_steps, now);
  FollowSample();
  FollowSelection(now);
}

void Recorder::Poll(Clock::time_point now) {
  page_.heartbeat.fetch_add(1, std::memory_order_relaxed);
  stacks_.Poll(now);
  if (stepper_ != Stepper::kNobody) return;
  // With no boundary to wait for, a change holds at once.
  const std::lock_guard lock(mutex_);
  if (stepper_ != Stepper::kNobody) return;
  gate_.Refresh(now);
  FollowSelection(now);
}

void Recorder::ReleaseTools() {
  const std::lock_guard lock(mutex_);
  tools_released_ = true;
  tools_.Follow(/*nvtx=*/false, /*cuda_profiler=*/false, step());
}

void Recorder::FollowSelection(Clock::time_point now) {
  const bool closed = gate_.is_window_over() && std::exchange(applied_.window_over, 1) == 0;
  const uint64_t version = applied_version_;
  ApplyIfDue(now);
  const bool sampled = gate_.is_open() && !tools_released_;
  tools_.Follow(sampled && gate_.selection().nvtx != 0,
                sampled && gate_.selection().cuda_profiler != 0, step());
  if (closed && version == applied_version_) page_.applied.Write(applied_);
}

void Recorder::FollowSample() {
  const Sample sample = page_.sample.Read().value_or(Sample{});
  if (std::exchange(sample_begins_, sample.first_step) != sample.first_step) {
    ops_to_sample_ = sample.max_ops;
  }
  is_in_sample_ = step() >= sample.first_step && step() - sample.first_step < sample.num_steps;
}

void Recorder::ApplyIfDue(Clock::time_point now) {
  const uint64_t version = page_.selection.version();
  if (version == applied_version_) return;
  const std::optional<Selection> selection = page_.selection.Read();
  // A write that overlapped these reads is picked up next time.
  if (!selection || page_.selection.version() != version) return;
  if (stepper_ != Stepper::kNobody && step() < selection->target_step) return;
  applied_version_ = version;
  gate_.Apply(*selection, step(), now);
  page_.applied.Write(applied_ = {selection->revision, step()});
}

}  // namespace muster::internal
