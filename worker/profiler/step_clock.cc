#include "worker/profiler/step_clock.h"

#include <bit>

namespace muster::internal {
namespace {

constexpr uint32_t kNoLoss = 0xFFFFFFFF;  // A NaN that no arithmetic produces.

}  // namespace

Result<std::unique_ptr<StepClock>> StepClock::Create(Page& page, Device& device) {
  MUSTER_ASSIGN_OR_RETURN(Buffer losses, device.AllocatePinned(kSlots * sizeof(float)));
  return std::make_unique<StepClock>(page, device, std::move(losses));
}

StepClock::StepClock(Page& page, Device& device, Buffer losses)
    : page_(page), device_(device), losses_(std::move(losses)) {
  for (uint64_t position = 0; position < kSlots; ++position) ClearLoss(position);
}

void StepClock::Start(Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  step_start_ = now;
}

Status StepClock::ReportLoss(const float* loss, Stream stream) {
  const std::lock_guard lock(mutex_);
  return device_.Copy(LossOf(current_), loss, sizeof(float), stream);
}

Status StepClock::EndStep(int64_t step, Clock::time_point now, Stream stream) {
  const std::lock_guard lock(mutex_);
  const std::chrono::nanoseconds duration = now - std::exchange(step_start_, now);
  // With the device this far behind, the step goes unrecorded and the next one takes its slot.
  if (current_ - oldest_ == kSlots - 1) return {};

  Slot& slot = slots_[current_ % kSlots];
  if (slot.marker == nullptr) {
    MUSTER_ASSIGN_OR_RETURN(slot.marker, device_.NewEvent(Device::EventKind::kMarker));
  }
  MUSTER_RETURN_IF_ERROR(slot.marker->Record(stream));
  slot.record = {.step = step, .duration_ns = static_cast<uint64_t>(duration.count())};
  if (oldest_ == current_++) last_progress_ = now;
  if (!device_.is_async()) PublishOldest();
  return {};
}

Result<bool> StepClock::Collect(Clock::time_point now, std::chrono::milliseconds timeout) {
  const std::lock_guard lock(mutex_);
  while (oldest_ != current_) {
    const Slot& slot = slots_[oldest_ % kSlots];
    MUSTER_ASSIGN_OR_RETURN(const bool done, slot.marker->IsDone());
    if (!done) {
      if (now - last_progress_ <= timeout) return false;
      return TimedOut(StrCat("the GPU's work for step ", slot.record.step), timeout);
    }
    last_progress_ = now;
    PublishOldest();
  }
  return true;
}

float* StepClock::LossOf(uint64_t position) const {
  return static_cast<float*>(losses_.get()) + position % kSlots;
}

void StepClock::ClearLoss(uint64_t position) { *LossOf(position) = std::bit_cast<float>(kNoLoss); }

void StepClock::PublishOldest() {
  StepRecord& record = slots_[oldest_ % kSlots].record;
  record.loss = *LossOf(oldest_);
  record.has_loss = static_cast<uint8_t>(std::bit_cast<uint32_t>(record.loss) != kNoLoss);
  page_.steps.Push(record);
  ClearLoss(oldest_++);
}

}  // namespace muster::internal
