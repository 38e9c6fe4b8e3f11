// A set of ranks that communicate.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include <muster/tensor.h>

namespace muster {
namespace internal {
class GroupState;
}

// Where the members of a group find each other. A session brings its own.
class MUSTER_EXPORT Store {
 public:
  virtual ~Store() = default;
  virtual Status Set(const std::string& key, const std::string& value) = 0;
  // Waits until some member has set `key`.
  virtual Result<std::string> Get(const std::string& key, std::chrono::milliseconds timeout) = 0;
};

struct GroupOptions {
  std::string name = "group";  // Groups that share a store need different names.
  int rank = 0;
  int size = 1;
  DeviceKind device = DeviceKind::kCpu;
  int device_index = 0;
  std::string address = "127.0.0.1";  // Where the other members can reach this one, on the CPU.
  std::vector<int> ranks;  // The members' ranks in the job, for errors. By default, from 0.
  // The same on every member. False saves the GPU memory of NCCL's all-reduce algorithms, and an
  // AllReduce that needs one then waits for the other members while NCCL connects it.
  bool will_all_reduce = true;
};

// Sets the variables that NCCL needs beside Muster's groups, unless they are set. Making a group on
// a GPU calls this, but NCCL reads each only once. So a trainer that uses NCCL earlier calls it
// first.
MUSTER_EXPORT void SetNcclDefaults();

// A handle: copies are the same group. Every member must make the same collective calls in the
// same order, from one thread at a time. After a communication error, all further calls fail.
class MUSTER_EXPORT Group {
 public:
  // Makes a group with no daemon or agent, and so with no profiling. Collective. Inside a job, use
  // Session::GetGroup instead.
  static Result<Group> Create(Store& store, const GroupOptions& options);

  explicit Group(std::shared_ptr<internal::GroupState> state) : state_(std::move(state)) {}

  const std::string& name() const;
  int rank() const;  // Within the group.
  int size() const;
  const std::vector<int>& ranks() const;  // The members' ranks in the job.
  DeviceKind device() const;
  Allocator& allocator() const;  // The default one.

  // Replaces `values` on every member with their sum over the group. Collective.
  Status AllReduce(float* values, int64_t count, const CallOptions& call = {}) const;

  // As Session::Health, for a group that has no session. It never waits.
  Status Health() const;

  // Ends this member's calls, present and future, with `cause`, and closes its connections. Any
  // thread may call it. It does nothing to a group of one.
  void Abort(std::string cause) const;

  internal::GroupState& state() const { return *state_; }

 private:
  std::shared_ptr<internal::GroupState> state_;
};

}  // namespace muster
