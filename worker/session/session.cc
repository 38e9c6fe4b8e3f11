#include <map>

#include <muster/session.h>

#include "worker/session/agent_client.h"
#include "worker/session/group_state.h"

namespace muster {

using internal::AgentClient;

struct Session::State {
  // Has its own lock, so that threads can connect different groups at once.
  struct GroupSlot {
    std::mutex mutex;
    std::optional<Result<Group>> group;  // A failure stays too: a rendezvous cannot be repeated.
  };

  ~State() {
    if (getpid() == owner) runtime->Flush();
  }

  int Coordinate(Axis axis) const { return layout.Coordinate(welcome.rank, axis); }
  internal::Profiler& profiler() const { return *runtime->profiler(); }

  AgentClient agent;
  const ipc::Welcome welcome;
  const Layout layout;
  const std::shared_ptr<internal::Runtime> runtime;
  const pid_t owner = getpid();

  std::mutex mutex;
  std::map<std::string, GroupSlot> groups;  // Guarded by mutex.
};

Result<Session> Session::Init(const SessionOptions& options) {
  MUSTER_ASSIGN_OR_RETURN(AgentContact contact, options.agent
                                                    ? Result<AgentContact>(*options.agent)
                                                    : AgentClient::ContactFromEnvironment());
  for (const std::string& name : options.groups) {
    MUSTER_RETURN_IF_ERROR(GroupAxes::Parse(name).status());
  }
  AgentClient agent(std::move(contact));
  MUSTER_ASSIGN_OR_RETURN(AgentClient::Attachment attachment, agent.Attach());
  const ipc::Welcome& welcome = attachment.welcome;
  MUSTER_ASSIGN_OR_RETURN(Layout layout, Layout::Create(welcome.layout));
  MUSTER_ASSIGN_OR_RETURN(
      auto runtime,
      internal::Runtime::Create(welcome.device, welcome.device_index, std::move(attachment.page)));
  agent.set_timeout(runtime->op_timeout());

  Session session(std::unique_ptr<State>(
      new State{std::move(agent), welcome, std::move(layout), std::move(runtime)}));
  for (const std::string& name : options.groups) {
    MUSTER_RETURN_IF_ERROR(session.GetGroup(name).status());
  }
  session.state_->profiler().steps().Start(internal::Clock::now());
  return session;
}

Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&& other) noexcept = default;
Session& Session::operator=(Session&& other) noexcept = default;
Session::~Session() = default;

int Session::rank() const { return state_->welcome.rank; }
int Session::world_size() const { return state_->layout.world(); }
int Session::local_rank() const { return state_->agent.contact().local_rank; }
DeviceKind Session::device() const { return state_->welcome.device; }
int Session::device_index() const { return state_->welcome.device_index; }

int Session::GetTensorParallelRank() const { return state_->Coordinate(Axis::kTp); }
int Session::GetTensorParallelWorldSize() const { return state_->layout.size(Axis::kTp); }
int Session::GetPipelineParallelRank() const { return state_->Coordinate(Axis::kPp); }
int Session::GetPipelineParallelWorldSize() const { return state_->layout.size(Axis::kPp); }
int Session::GetDataParallelRank() const { return state_->Coordinate(Axis::kDp); }
int Session::GetDataParallelWorldSize() const { return state_->layout.size(Axis::kDp); }
int Session::GetSequenceParallelRank() const { return state_->Coordinate(Axis::kCp); }
int Session::GetSequenceParallelWorldSize() const { return state_->layout.size(Axis::kCp); }
int Session::GetExpertParallelRank() const { return state_->Coordinate(Axis::kEp); }
int Session::GetExpertParallelWorldSize() const { return state_->layout.size(Axis::kEp); }

Result<std::vector<int>> Session::GetGroupRanks(std::string_view name) const {
  MUSTER_ASSIGN_OR_RETURN(const GroupAxes axes, GroupAxes::Parse(name));
  return state_->layout.Members(axes, rank());
}

Result<Group> Session::GetGroup(std::string_view name) {
  MUSTER_ASSIGN_OR_RETURN(const GroupAxes axes, GroupAxes::Parse(name));
  std::unique_lock table_lock(state_->mutex);
  State::GroupSlot& slot = state_->groups[axes.name()];
  table_lock.unlock();

  const std::lock_guard lock(slot.mutex);
  if (!slot.group) {
    std::vector<int> ranks = state_->layout.Members(axes, rank());
    const auto place = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
    slot.group = internal::GroupState::Connect(
        state_->runtime, {axes.name(), std::move(ranks), place, state_->welcome.address},
        state_->agent);
  }
  return *slot.group;
}

Region Session::Timed(std::string_view name, const RegionOptions& options) {
  const internal::Device& device = state_->runtime->device();
  if (device.is_async() && device.IsCapturing(options.stream)) return {};
  internal::Profiler& profiler = state_->profiler();
  const NameId op = profiler.Intern(name.empty() ? "(unnamed)" : name);
  const NameId label = options.label.empty() ? 0 : profiler.Intern(options.label);
  // A group made outside the session has no name on the page.
  const OpIdentity identity =
      options.group != nullptr ? options.group->state().Identify(op, label) : OpIdentity{op, label};
  return profiler.Begin(identity, /*sequence=*/0, options.bytes, options.profile, options.stream);
}

Status Session::Step(Stream stream) { return StepTo(step() + 1, stream); }

Status Session::StepTo(int64_t completed_steps, Stream stream) {
  if (completed_steps < 0) {
    return InvalidArgument("the step count ", completed_steps, " is negative");
  }
  internal::Runtime& runtime = *state_->runtime;
  MUSTER_RETURN_IF_ERROR(runtime.Explain(runtime.failure()));
  MUSTER_RETURN_IF_ERROR(runtime.device().MakeCurrent());
  if (runtime.device().IsCapturing(stream)) {
    return FailedPrecondition("Step cannot be captured in a CUDA graph; call it after each replay");
  }
  MUSTER_RETURN_IF_ERROR(state_->profiler().EndStep(completed_steps, stream));
  return runtime.faults().Take();
}

Status Session::Health() const { return state_->runtime->Health(); }

int64_t Session::step() const { return state_->profiler().step(); }

}  // namespace muster
