#pragma once

#include <condition_variable>
#include <optional>
#include <thread>
#include <vector>

#include "worker/attach/attachment.h"
#include "worker/device/device.h"
#include "worker/ep/fault_inbox.h"
#include "worker/ep/load_table.h"
#include "worker/profiler/profiler.h"

namespace muster::internal {

// What the groups of one worker share: the device, libmuster's one background thread and, inside a
// job, the page and the profiler. That thread beats on the page, collects finished timings and
// loads, and aborts the communicators when the job or NCCL has failed, or the device has hung.
// Thread-safe.
class Runtime {
 public:
  static Result<std::shared_ptr<Runtime>> Create(DeviceKind kind, int device_index,
                                                 std::shared_ptr<Attachment> attachment);
  Runtime(std::unique_ptr<Device> device, Buffer fault_flags, std::chrono::milliseconds op_timeout)
      : device_(std::move(device)), faults_(std::move(fault_flags)), op_timeout_(op_timeout) {}
  ~Runtime();

  Device& device() const { return *device_; }
  Profiler* profiler() const { return profiler_.get(); }  // Null outside a job.
  LoadTable* loads() const { return loads_.get(); }       // So is this.
  FaultInbox& faults() { return faults_; }
  std::chrono::milliseconds op_timeout() const { return op_timeout_; }

  void Watch(const std::shared_ptr<Communicator>& communicator);

  // Why this worker cannot go on, if it cannot.
  Status failure() const { return failure_.Get(); }
  // A lost connection is nearly always a dead worker, which the daemon can name. So for such an
  // error this waits a moment, and returns the job's failure if there turns out to be one.
  Status Explain(const Status& error) const;

  // The explained failure, or else a static dispatch's fault. Either is certain to be known for any
  // work that the device has finished.
  Status Health();

  // Publishes the timings that the device has yet to finish, and the load that comes before them.
  void Flush();

 private:
  std::vector<std::shared_ptr<Communicator>> Communicators();
  void LookForFailure();
  Status JobFailure() const;
  void RunInBackground(const std::stop_token& stop);
  void Tend();

  std::unique_ptr<Device> device_;
  FaultInbox faults_;
  std::chrono::milliseconds op_timeout_;
  std::shared_ptr<Attachment> attachment_;  // Null outside a job.
  std::unique_ptr<Profiler> profiler_;
  std::unique_ptr<LoadTable> loads_;
  FirstError failure_;

  std::mutex mutex_;
  std::vector<std::weak_ptr<Communicator>> communicators_;  // Guarded by mutex_.
  std::jthread background_;
};

}  // namespace muster::internal
