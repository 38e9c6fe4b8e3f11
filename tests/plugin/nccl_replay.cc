#include "tests/plugin/nccl_replay.h"

namespace muster::test {

using namespace internal::nccl;  // NOLINT(google-build-using-namespace)

void Lane::Post(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  changed_.notify_all();
}

void Lane::Drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return jobs_.empty(); });
}

void Lane::Run(const std::stop_token& stop) {
  for (std::unique_lock lock(mutex_); changed_.wait(lock, stop, [&] { return !jobs_.empty(); });) {
    const std::function<void()> job = jobs_.front();
    lock.unlock();
    job();
    lock.lock();
    jobs_.pop_front();
    changed_.notify_all();
  }
}

ReplayedCommunicator::ReplayedCommunicator(const Profiler& plugin, int rank, int size,
                                           const char* name, uint64_t id)
    : plugin_(plugin), rank_(rank) {
  plugin.init(&context_, id, &nccl_mask, name, 1, size, rank, nullptr);
}

ReplayedCommunicator::~ReplayedCommunicator() {
  Drain();
  if (context_ != nullptr) plugin_.finalize(context_);
}

void ReplayedCommunicator::Drain() {
  launcher_.Drain();
  proxy_.Drain();
}

void* ReplayedCommunicator::Start(const Event& event) const {
  void* handle = reinterpret_cast<void*>(0xDEAD);  // NCCL does not clear it first.
  plugin_.start_event(context_, &handle, &event);
  return handle;
}

void ReplayedCommunicator::Stop(void* handle) const {
  if (handle != nullptr) plugin_.stop_event(handle);
}

void ReplayedCommunicator::Issue(std::vector<NcclCall> calls) {
  thread_local void* coll_api = nullptr;  // NCCL never clears this one at all.
  void* group = nullptr;
  std::vector<Task> tasks;
  for (NcclCall& call : calls) {
    const int mask = std::atomic_ref(nccl_mask).load();
    if (mask != 0 && group == nullptr) {
      group = Start({.type = kGroupApi, .group_api = {call.is_captured}});
      if (group != nullptr) plugin_.record_state(group, 23, nullptr);
    }
    void* api = nullptr;
    if (call.peer < 0 && (mask & (kCollApi | kColl | kKernelCh)) != 0) {
      coll_api = Start(
          {kCollApi,
           group,
           0,
           {.coll_api = {call.func, call.count, call.datatype, 0, nullptr, call.is_captured}}});
    } else if (call.peer >= 0 && (mask & (kP2pApi | kP2p | kKernelCh)) != 0) {
      api = Start({kP2pApi,
                   group,
                   0,
                   {.p2p_api = {call.func, call.count, call.datatype, nullptr, call.is_captured}}});
    }
    if (call.peer < 0) api = coll_api;
    Stop(api);
    tasks.push_back({std::move(call), mask, api});
  }
  launcher_.Post([this, tasks, group] { Launch(tasks, group); });
  Stop(group);
}

void ReplayedCommunicator::Launch(const std::vector<Task>& tasks, void* group_handle) {
  if ((tasks[0].mask & kKernelLaunch) != 0) {
    void* launch = Start({.type = kKernelLaunch, .parent = group_handle});
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    Stop(launch);
  }
  for (const auto& [call, mask, api_handle] : tasks) {
    if ((mask & (kKernelCh | (call.peer < 0 ? kColl : kP2p))) == 0) continue;
    Stop(Start({.type = kGroup}));
    const auto count = static_cast<uint8_t>(call.channels.size() + call.num_silent_channels);
    void* handle =
        call.peer < 0
            ? Start(
                  {kColl, api_handle, rank_, {.coll = {.func = call.func, .num_channels = count}}})
            : Start({kP2p,
                     api_handle,
                     rank_,
                     {.p2p = {.func = call.func, .peer = call.peer, .num_channels = count}}});
    Stop(handle);  // It has only been queued.
    if ((mask & kKernelCh) == 0 || call.peer == rank_) continue;
    proxy_.Post([this, call, handle] { ReportChannels(call, handle); });
  }
}

void ReplayedCommunicator::ReportChannels(const NcclCall& call, void* task_handle) {
  const std::lock_guard lock(gpu_);
  // One from another process, whose parent is an address there.
  Stop(Start({.type = kProxyOp, .parent = reinterpret_cast<void*>(0x7F0012345670)}));
  for (uint8_t channel = 5; const auto& [start, end] : call.channels) {
    void* handle = Start({kKernelCh, task_handle, -1, {.kernel_ch = {channel++, start}}});
    if (handle != nullptr) plugin_.record_state(handle, kKernelChStop, &end);
    Stop(handle);
  }
}

}  // namespace muster::test
