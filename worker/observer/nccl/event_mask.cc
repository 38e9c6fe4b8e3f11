#include "worker/observer/nccl/event_mask.h"

#include "worker/observer/nccl/abi.h"

namespace muster::internal {
namespace {

// None of these reaches the GPU or the proxy thread. P2p is what shows a send to oneself.
constexpr int kEventsOfCalls = nccl::kCollApi | nccl::kP2pApi | nccl::kP2p;

int BitOf(Stopwatch stopwatch) {
  return stopwatch == Stopwatch::kChannelTimers ? nccl::kKernelCh : nccl::kKernelLaunch;
}

}  // namespace

void EventMask::Attach(int* mask) {
  mask_ = mask;
  Store();
}

void EventMask::Follow(bool is_timing) {
  if (is_timing_.exchange(is_timing) != is_timing) Store();
}

void EventMask::DistrustChannelTimers() {
  if (stopwatch_.exchange(Stopwatch::kLaunchEvents) != Stopwatch::kLaunchEvents) Store();
}

bool EventMask::Allows(Stopwatch stopwatch) const {
  return is_attached() && (std::atomic_ref(*mask_).load() & BitOf(stopwatch)) != 0;
}

bool EventMask::has_just_changed() const {
  return std::chrono::steady_clock::now() - changed_at_.load() < std::chrono::milliseconds(250);
}

void EventMask::HandToHooks() {
  is_alone_ = false;
  Store();
}

void EventMask::Raise(Stopwatch stopwatch) {
  ++num_raised_[static_cast<int>(stopwatch)];
  Store();
}

void EventMask::Lower(Stopwatch stopwatch) {
  --num_raised_[static_cast<int>(stopwatch)];
  Store();
}

int EventMask::Wanted() const {
  if (is_alone_) return kEventsOfCalls | (is_timing_ ? BitOf(stopwatch_) : 0);
  // If two threads differ, channel timers give way, since they may not suit the other's op.
  for (const Stopwatch stopwatch : {Stopwatch::kLaunchEvents, Stopwatch::kChannelTimers}) {
    if (num_raised_[static_cast<int>(stopwatch)] > 0) return kEventsOfCalls | BitOf(stopwatch);
  }
  return 0;
}

// With no lock, another thread's store may be overwritten. So each checks its own afterwards.
void EventMask::Store() {
  if (!is_attached()) return;
  if (is_alone_) changed_at_ = std::chrono::steady_clock::now();
  int wanted = 0;
  do {
    std::atomic_ref(*mask_).store(wanted = Wanted());
  } while (wanted != Wanted());
}

}  // namespace muster::internal
