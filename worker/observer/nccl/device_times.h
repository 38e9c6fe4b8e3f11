#pragma once

#include "worker/observer/nccl/event_mask.h"
#include "worker/observer/nccl/launch_events.h"
#include "worker/profiler/recorder.h"

namespace muster::internal {

// Follows selected NCCL ops from their call to their end on the GPU, and publishes their times.
//
// NCCL reports from the caller's thread, from a launching thread and from the proxy thread, which
// also drives the network. So all but Collect only touch atomics in a fixed table. An op is named
// by a token, not by a pointer, because NCCL hands old handles back: a stale token does nothing.
class DeviceTimes {
 public:
  using Token = uint64_t;  // Below 2^60. 0 for none.

  explicit DeviceTimes(Recorder& recorder) : recorder_(recorder) {}

  // Round the call. With no room, Begin counts the op as dropped. `may_go_unseen` if NCCL
  // may not have been asked for this op's kernel, which is then not waited for so long.
  Token Begin(const TimingRecord& record, Stopwatch stopwatch, bool may_go_unseen = false);
  void EndCall(Token token, bool succeeded);

  // One call may be several of NCCL's tasks. Each is announced, later queued, and then run.
  void OnAnnounced(Token token, uint64_t batch);
  void OnQueued(Token token, int num_channels);
  void OnChannelStart(Token token, uint64_t gpu_ns);
  void OnChannelEnd(Token token, uint64_t gpu_ns);
  // Whether an op in this batch is to be timed by its launches.
  bool Awaits(uint64_t batch) const { return awaited_[batch % awaited_.size()] == batch; }
  LaunchEvents& launches() { return launches_; }

  // Publishes what has finished, and gives up on what is overdue. Returns whether that was all.
  bool Collect(Clock::time_point now);

  static constexpr size_t kMaxOps = 8192;

 private:
  struct Progress {
    bool operator==(const Progress&) const = default;
    int announced;
    int queued;
    int channels;
    int started;
    int ended;
  };

  struct Slot {
    Progress Read() const { return {announced, queued, channels, started, ended}; }

    std::atomic<bool> is_claimed = false;
    std::atomic<Token> token = 0;  // Set last, and cleared first.
    TimingRecord record = {};
    std::atomic<Stopwatch> stopwatch = {};
    bool may_go_unseen = false;
    Clock::time_point began;
    std::atomic<int64_t> call_ns = 0;  // 0 during the call, and negative if it failed.
    std::atomic<uint64_t> batch = 0;
    std::atomic<int> announced = 0;
    std::atomic<int> queued = 0;
    std::atomic<int> channels = 0;
    std::atomic<int> started = 0;
    std::atomic<int> ended = 0;
    std::atomic<uint64_t> first_start_ns = 0;
    std::atomic<uint64_t> last_end_ns = 0;

    // The collector's own.
    Progress seen = {};
    Clock::time_point last_change;
    std::optional<uint64_t> launched_ns;
  };

  Slot* Find(Token token);
  // Publishes or drops the op if it is time, and returns whether it was.
  bool Settle(Slot& slot, Clock::time_point now);
  void PublishChannelTime(Slot& slot);
  void Publish(Slot& slot, TimeSource clock, uint64_t duration_ns);

  Recorder& recorder_;
  std::array<Slot, kMaxOps> slots_;
  std::atomic<Token> last_token_ = 0;
  std::atomic<int> num_busy_ = 0;
  // A ring, since a batch is launched as soon as it is whole.
  std::array<std::atomic<uint64_t>, 2 * kMaxOps> awaited_ = {};
  LaunchEvents launches_;
  std::mutex collector_mutex_;
};

}  // namespace muster::internal
