#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

namespace muster::internal {

// How an op's time on the GPU is to be taken.
//
// NCCL's own channel timers are the best, but the host finds them by counting kernels. A send to
// oneself, as in any all-to-all, and a graph's replay are counted by the GPU alone. From then on
// that communicator's timers belong to earlier ops, or never come, and NCCL would wait for them.
enum class Stopwatch : uint8_t { kChannelTimers, kLaunchEvents };

// The process-wide mask that says which events NCCL reports, and which it reads as each op begins.
class EventMask {
 public:
  // From each communicator's init.
  void Attach(int* mask);
  bool is_attached() const { return mask_ != nullptr; }

  // Alone, the plugin is the source of ops. It hears of each, and times them while `is_timing`.
  bool is_alone() const { return is_alone_; }
  void Follow(bool is_timing);
  Stopwatch stopwatch() const { return stopwatch_; }
  void DistrustChannelTimers();
  // Whether an op that begins now would be timed that way.
  bool Allows(Stopwatch stopwatch) const;
  // NCCL reads the mask before it tells of an op, so that op may have had the one before.
  bool has_just_changed() const;

  // From then on the mask is 0, but during a call that PyTorch's hooks have raised it for.
  void HandToHooks();
  void Raise(Stopwatch stopwatch);
  void Lower(Stopwatch stopwatch);

 private:
  int Wanted() const;
  void Store();

  std::atomic<int*> mask_ = nullptr;
  std::atomic<std::chrono::steady_clock::time_point> changed_at_ = {};  // While it is alone.
  std::atomic<bool> is_alone_ = true;
  std::atomic<bool> is_timing_ = false;
  std::atomic<Stopwatch> stopwatch_ = Stopwatch::kChannelTimers;
  std::array<std::atomic<int>, 2> num_raised_ = {};  // By Stopwatch.
};

}  // namespace muster::internal
