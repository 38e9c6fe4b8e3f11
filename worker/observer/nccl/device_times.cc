#include "worker/observer/nccl/device_times.h"

#include <algorithm>
#include <utility>

namespace muster::internal {
namespace {

using std::chrono::nanoseconds;
using std::chrono::seconds;

// NCCL may announce more channels than it runs, or lose one's record.
constexpr std::chrono::milliseconds kChannelPatience(500);
// Some kernels, such as those on symmetric windows, are never reported as queued.
constexpr seconds kQueuePatience(5);
constexpr seconds kKernelPatience(600);

template <typename Better>
void KeepBest(std::atomic<uint64_t>& best, uint64_t value, Better is_better) {
  for (uint64_t known = best;
       is_better(value, known) && !best.compare_exchange_weak(known, value);) {
  }
}

}  // namespace

DeviceTimes::Token DeviceTimes::Begin(const TimingRecord& record, Stopwatch stopwatch,
                                      bool may_go_unseen) {
  const Token token = ++last_token_;
  Slot& slot = slots_[token % kMaxOps];
  if (slot.is_claimed.exchange(true)) {
    recorder_.Drop(record);
    return 0;
  }
  ++num_busy_;
  slot.record = record;
  slot.stopwatch = stopwatch;
  slot.may_go_unseen = may_go_unseen;
  slot.began = slot.last_change = Clock::now();
  slot.seen = {};
  slot.launched_ns.reset();
  slot.call_ns = 0;
  slot.batch = slot.last_end_ns = 0;
  slot.first_start_ns = UINT64_MAX;
  slot.announced = slot.queued = slot.channels = slot.started = slot.ended = 0;
  return slot.token = token;
}

DeviceTimes::Slot* DeviceTimes::Find(Token token) {
  Slot& slot = slots_[token % kMaxOps];
  return token != 0 && slot.token == token ? &slot : nullptr;
}

void DeviceTimes::EndCall(Token token, bool succeeded) {
  Slot* slot = Find(token);
  if (slot == nullptr || slot->call_ns != 0) return;
  const nanoseconds duration = Clock::now() - slot->began;
  slot->call_ns = succeeded ? std::max<int64_t>(duration.count(), 1) : -1;
}

void DeviceTimes::OnAnnounced(Token token, uint64_t batch) {
  if (Slot* slot = Find(token)) {
    slot->batch = batch;
    ++slot->announced;
    if (slot->stopwatch == Stopwatch::kLaunchEvents) awaited_[batch % awaited_.size()] = batch;
  }
}

void DeviceTimes::OnQueued(Token token, int num_channels) {
  if (Slot* slot = Find(token)) {
    slot->channels += num_channels;
    ++slot->queued;
  }
}

void DeviceTimes::OnChannelStart(Token token, uint64_t gpu_ns) {
  if (Slot* slot = Find(token)) {
    KeepBest(slot->first_start_ns, gpu_ns, std::less());
    ++slot->started;
  }
}

void DeviceTimes::OnChannelEnd(Token token, uint64_t gpu_ns) {
  if (Slot* slot = Find(token)) {
    // A time of 0 spoils the sample, whichever end it is at.
    if (gpu_ns == 0) slot->first_start_ns = 0;
    KeepBest(slot->last_end_ns, gpu_ns, std::greater());
    ++slot->ended;
  }
}

bool DeviceTimes::Collect(Clock::time_point now) {
  const std::lock_guard lock(collector_mutex_);
  const std::map<uint64_t, uint64_t> batches = launches_.TakeFinished();
  if (num_busy_ == 0) return true;
  for (Slot& slot : slots_) {
    if (slot.token == 0) continue;
    if (const auto batch = batches.find(slot.batch); batch != batches.end()) {
      slot.launched_ns = slot.launched_ns.value_or(0) + batch->second;
    }
    if (!Settle(slot, now)) continue;
    slot.token = 0;
    slot.is_claimed = false;
    --num_busy_;
  }
  return num_busy_ == 0;
}

bool DeviceTimes::Settle(Slot& slot, Clock::time_point now) {
  const int64_t call_ns = slot.call_ns;
  const Progress progress = slot.Read();
  if (progress != std::exchange(slot.seen, progress)) slot.last_change = Clock::now();
  if (call_ns == 0) return false;

  const Clock::duration quiet = now - slot.last_change;
  const bool by_channels = slot.stopwatch == Stopwatch::kChannelTimers;
  const bool all_queued = progress.queued >= progress.announced;
  const bool has_started = by_channels && progress.started > 0;
  const bool has_ended =
      has_started && progress.ended == progress.started &&
      ((all_queued && progress.ended >= progress.channels) || quiet > kChannelPatience);
  // As in a group of one.
  const bool has_no_kernel =
      progress.announced == 0 || slot.launched_ns == 0U ||
      (by_channels && progress.channels == 0 && (all_queued || quiet > kQueuePatience)) ||
      (slot.may_go_unseen && !has_started && quiet > kQueuePatience);

  const bool succeeded = call_ns > 0;
  if (succeeded && !by_channels && slot.launched_ns > 0U) {
    Publish(slot, TimeSource::kCudaEvents, slot.launched_ns.value_or(0));
  } else if (succeeded && has_ended) {
    PublishChannelTime(slot);
  } else if (succeeded && has_no_kernel) {
    Publish(slot, TimeSource::kIssue, call_ns);
  } else if (!succeeded || quiet > kKernelPatience) {
    recorder_.Drop(slot.record);
  } else {
    return false;
  }
  return true;
}

// NCCL's ring of timers can be overwritten before it is read.
void DeviceTimes::PublishChannelTime(Slot& slot) {
  const uint64_t start = slot.first_start_ns;
  const uint64_t end = slot.last_end_ns;
  const nanoseconds longest_possible = Clock::now() - slot.began + seconds(1);
  if (start != 0 && end > start && std::cmp_less(end - start, longest_possible.count())) {
    Publish(slot, TimeSource::kNcclKernel, end - start);
  } else {
    recorder_.Drop(slot.record);
  }
}

void DeviceTimes::Publish(Slot& slot, TimeSource clock, uint64_t duration_ns) {
  slot.record.clock = clock;
  slot.record.duration_ns = duration_ns;
  recorder_.Publish(slot.record);
}

}  // namespace muster::internal
