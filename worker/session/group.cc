#include <numeric>

#include "common/layout.h"
#include "worker/session/operation.h"
#include "worker/session/process_bound.h"

namespace muster {
namespace internal {
namespace {

// NCCL connects its channels and loads its kernels at their first use, which blocks the host.
// Better here than in a step.
Status WarmUp(const Group& group) {
  MUSTER_ASSIGN_OR_RETURN(const Operation op, Operation::Open(group, {}));
  MUSTER_ASSIGN_OR_RETURN(const auto words, op.NewArray<int64_t>(group.size() + 1));
  const GroupState& state = op.group();
  MUSTER_RETURN_IF_ERROR(state.runtime().Explain(state.communicator()->Prepare(words.get())));
  MUSTER_RETURN_IF_ERROR(op.Fill(words.get(), 0, sizeof(int64_t)));
  MUSTER_RETURN_IF_ERROR(op.AllGather(words.get(), words.get() + 1, sizeof(int64_t)));
  MUSTER_ASSIGN_OR_RETURN(const auto done, op.device().NewEvent(Device::EventKind::kMarker));
  return op.Synchronize(*done, "connecting");
}

}  // namespace

GroupState::GroupState(std::shared_ptr<Runtime> runtime, Membership membership)
    : runtime_(std::move(runtime)), membership_(std::move(membership)) {
  membership_.timeout = runtime_->op_timeout();
  if (Profiler* profiler = runtime_->profiler()) {
    name_id_ = profiler->Intern(membership_.name);
    lane_ = profiler->recorder().lanes().OfGroup(membership_.ranks, membership_.name);
  }
  if (membership_.size() > 1) {
    communicator_ = runtime_->device().NewCommunicator(membership_);
    runtime_->Watch(communicator_);
  }
}

GroupState::~GroupState() {
  shared_.clear();
  if (communicator_ != nullptr) communicator_->Close();
}

Result<Group> GroupState::Connect(std::shared_ptr<Runtime> runtime, Membership membership,
                                  Store& store) {
  Group group(MakeProcessBound<GroupState>(std::move(runtime), std::move(membership)));
  const GroupState& state = group.state();
  if (state.communicator_ == nullptr) return group;
  MUSTER_RETURN_IF_ERROR(state.runtime_->device().MakeCurrent());
  MUSTER_RETURN_IF_ERROR(state.runtime_->Explain(state.communicator_->Connect(store)));
  MUSTER_RETURN_IF_ERROR(WarmUp(group));
  return group;
}

Result<Membership> GroupState::MembershipOf(const GroupOptions& options) {
  if (options.size > kMaxWorldSize || options.rank < 0 || options.rank >= options.size) {
    return InvalidArgument("rank ", options.rank, " of ", options.size, " is no place in a group");
  }
  std::vector<int> ranks = options.ranks;
  if (ranks.empty()) {
    ranks.resize(options.size);
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  if (std::ssize(ranks) != options.size) {
    return InvalidArgument("ranks lists ", ranks.size(), " but size is ", options.size);
  }
  return Membership{options.name, std::move(ranks), options.rank, options.address,
                    options.will_all_reduce};
}

void GroupState::Abort(const Status& cause) const {
  if (communicator_ != nullptr) std::ignore = communicator_->Abort(cause);
}

void GroupState::Await(const std::shared_future<Status>& started) const {
  while (started.wait_for(kInterruptInterval) != std::future_status::ready) {
    if (IsInterrupted()) Abort(Interrupted(StrCat("a started call in group ", membership_.name)));
  }
}

}  // namespace internal

Result<Group> Group::Create(Store& store, const GroupOptions& options) {
  MUSTER_ASSIGN_OR_RETURN(auto membership, internal::GroupState::MembershipOf(options));
  MUSTER_ASSIGN_OR_RETURN(auto runtime,
                          internal::Runtime::Create(options.device, options.device_index, {}));
  return internal::GroupState::Connect(std::move(runtime), std::move(membership), store);
}

const std::string& Group::name() const { return state_->membership().name; }
int Group::rank() const { return state_->membership().rank; }
int Group::size() const { return state_->membership().size(); }
const std::vector<int>& Group::ranks() const { return state_->membership().ranks; }
DeviceKind Group::device() const { return state_->runtime().device().kind(); }
Allocator& Group::allocator() const { return state_->runtime().device(); }

void Group::Abort(std::string cause) const {
  state_->Abort({StatusCode::kAborted, std::move(cause)});
}

Status Group::Health() const {
  MUSTER_RETURN_IF_ERROR(internal::Operation::OpenLocal(*this, {}).status());
  return state_->runtime().Health();
}

Status Group::AllReduce(float* values, int64_t count, const CallOptions& call) const {
  MUSTER_RETURN_IF_ERROR(internal::CheckView("values", {values, DType::kFloat32, count}));
  MUSTER_ASSIGN_OR_RETURN(const auto op, internal::Operation::Open(*this, call));
  const Region region = op.Begin(Op::kAllReduce, count * sizeof(float));
  return op.AllReduce(values, count);
}

}  // namespace muster
