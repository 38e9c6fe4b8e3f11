// Calls a profiler plugin as NCCL 2.28 does: in its order, from its threads, and with its quirks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "worker/observer/nccl/abi.h"

namespace muster::test {

inline int nccl_mask = 0;  // One for the process.
inline std::atomic<uint64_t> last_communicator_id = 0xABB;

struct NcclCall {
  const char* func = "AllReduce";
  size_t count = 256;
  const char* datatype = "ncclFloat32";
  int peer = -1;  // For Send and Recv.
  // The GPU's start and end on each channel.
  std::vector<std::pair<uint64_t, uint64_t>> channels = {{1000, 4000}, {1500, 6000}};
  int num_silent_channels = 0;  // Announced, but never reported.
  bool is_captured = false;
};

// Runs jobs in order, on a thread of its own.
class Lane {
 public:
  void Post(std::function<void()> job);
  void Drain();

 private:
  void Run(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> jobs_;
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

// A non-blocking communicator, so NCCL launches from a thread of its own.
class ReplayedCommunicator {
 public:
  ReplayedCommunicator(const internal::nccl::Profiler& plugin, int rank, int size,
                       const char* name = nullptr, uint64_t id = ++last_communicator_id);
  ~ReplayedCommunicator();

  // One ncclGroupStart and ncclGroupEnd. The kernel's events follow later.
  void Issue(std::vector<NcclCall> calls);
  // Until every event has been delivered.
  void Drain();
  // The GPU reports nothing while the result lives.
  std::unique_lock<std::mutex> Stall() { return std::unique_lock(gpu_); }

 private:
  struct Task {
    NcclCall call;
    int mask;
    void* api_handle;
  };

  void* Start(const internal::nccl::Event& event) const;
  void Stop(void* handle) const;
  void Launch(const std::vector<Task>& tasks, void* group_handle);
  void ReportChannels(const NcclCall& call, void* task_handle);

  const internal::nccl::Profiler& plugin_;
  const int rank_;
  void* context_ = nullptr;
  std::mutex gpu_;
  Lane proxy_;
  Lane launcher_;
};

}  // namespace muster::test
