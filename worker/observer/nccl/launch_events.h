#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <optional>

namespace muster::internal {

// Puts a pair of CUDA events round NCCL's kernels. A batch is all that one ncclGroupEnd, or one
// bare call, launches.
class LaunchEvents {
 public:
  // On the launching thread. They never wait. Begin returns what to pass to End, if there is room.
  std::optional<size_t> Begin(uint64_t batch, void* stream);
  void End(size_t launch);

  // The kernel time of each batch that has finished since the last call, or 0 if it cannot be
  // read. One thread at a time.
  std::map<uint64_t, uint64_t> TakeFinished();

 private:
  enum class State : uint8_t { kFree, kClaimed, kLaunching, kLaunched };

  struct Launch {
    std::atomic<State> state = State::kFree;
    uint64_t batch = 0;
    void* stream = nullptr;
    void* context = nullptr;  // The one that the events belong to.
    void* start = nullptr;
    void* end = nullptr;
    bool is_recorded = false;
  };

  static bool Prepare(Launch& launch);
  // Nothing while it runs.
  static std::optional<uint64_t> Read(const Launch& launch);

  std::array<Launch, 4096> launches_;
  std::atomic<size_t> next_ = 0;
  std::atomic<int> num_busy_ = 0;
};

}  // namespace muster::internal
