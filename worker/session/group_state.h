#pragma once

#include <future>
#include <map>

#include <muster/group.h>

#include "worker/session/runtime.h"

namespace muster::internal {

// What a Group handle points to.
class GroupState {
 public:
  // Collective.
  static Result<Group> Connect(std::shared_ptr<Runtime> runtime, Membership membership,
                               Store& store);
  static Result<Membership> MembershipOf(const GroupOptions& options);
  GroupState(std::shared_ptr<Runtime> runtime, Membership membership);
  GroupState(const GroupState&) = delete;
  ~GroupState();

  Runtime& runtime() const { return *runtime_; }
  const std::shared_ptr<Runtime>& shared_runtime() const { return runtime_; }
  const Membership& membership() const { return membership_; }
  // Null in a group of one, which needs neither NCCL nor a socket.
  Communicator* communicator() const { return communicator_.get(); }

  void Abort(const Status& cause) const;
  // Waits for a call that another thread runs. An interrupt ends that call.
  void Await(const std::shared_future<Status>& started) const;

  OpIdentity Identify(NameId op, NameId label) const {
    return {op, label, name_id_, membership_.size()};
  }
  Lane* lane() const { return lane_; }  // Null outside a job.

  // What the group's layers share, by a key of theirs. It starts as null, and lasts as long as the
  // group, so every member finds the same whenever each drops its layers.
  std::shared_ptr<void>& shared(const std::string& key) { return shared_[key]; }

  // On the CPU: the last call that was started for overlap. The next collective has to follow it.
  std::shared_future<Status>& latest_started() { return latest_started_; }

 private:
  std::shared_ptr<Runtime> runtime_;
  Membership membership_;
  std::shared_ptr<Communicator> communicator_;
  NameId name_id_ = 0;
  Lane* lane_ = nullptr;
  std::map<std::string, std::shared_ptr<void>> shared_;
  std::shared_future<Status> latest_started_;
};

}  // namespace muster::internal
