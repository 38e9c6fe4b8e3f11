#include "worker/agent/crew.h"

#include <csignal>

#include "common/errors.h"
#include "control/describe.h"
#include "control/job_folder.h"

namespace muster::agent {
namespace {

using std::chrono::seconds;

// How long a worker has to act on an error before SIGTERM, and on a signal before SIGKILL.
constexpr seconds kErrorGrace(2);
constexpr seconds kFailureGrace(5);
constexpr seconds kStopGrace(10);
constexpr seconds kInterruptGrace(30);  // As torchrun's, and long enough for a small checkpoint.

}  // namespace

absl::StatusOr<std::unique_ptr<Crew>> Crew::Launch(const Setup& setup, const AgentAddress& agent,
                                                   const v1::Directive& directive,
                                                   const Janitor& janitor, Batcher& batcher) {
  MUSTER_ASSIGN_OR_RETURN(Layout layout, FromProto(directive.assignment().layout()));
  std::unique_ptr<Crew> crew(new Crew(setup, std::move(layout), janitor, batcher));
  for (int local_rank = 0; local_rank < setup.num_workers(); ++local_rank) {
    MUSTER_ASSIGN_OR_RETURN(WorkerPage page,
                            WorkerPage::Create(directive.assignment().first_rank() + local_rank));
    crew->workers_.push_back({std::move(page)});
  }
  crew->Direct(directive);
  for (int local_rank = 0; Worker & worker : crew->workers_) {
    SpawnOptions options = {
        setup.command, WorkerEnvironment(directive, crew->layout_, local_rank++, setup, agent)};
    const absl::Status started = crew->halted_ ? absl::CancelledError("another worker had failed")
                                               : crew->Start(worker, options);
    if (!started.ok()) {
      crew->OnEnded(worker, false, StrCat("was not started: ", started.message()), Clock::now());
    }
  }
  return crew;
}

absl::Status Crew::Start(Worker& worker, SpawnOptions options) {
  UniqueFd log;
  if (!setup_.log_dir.empty()) {
    const std::filesystem::path path = setup_.log_dir / StrCat("rank-", worker.page.rank(), ".log");
    log = OpenLog(path);
    if (!log.valid()) return ErrnoError(StrCat("cannot open ", path.string()));
    options.descriptors = {{STDOUT_FILENO, log.get()}, {STDERR_FILENO, log.get()}};
  }
  MUSTER_ASSIGN_OR_RETURN(Process process, Process::Spawn(options));
  janitor_.Watch(process.pid());
  worker.page.status().set_pid(process.pid());
  worker.page.status().set_phase(v1::WORKER_PHASE_RUNNING);
  worker.process = std::move(process);
  return absl::OkStatus();
}

void Crew::Direct(const v1::Directive& directive) {
  layout_ = FromProto(directive.assignment().layout()).value_or(layout_);
  for (int index = 0; Worker & worker : workers_) {
    worker.page.Direct(directive, index++, setup_.host.address());
  }
}

// Workers that share GPUs all have a LOCAL_RANK of 0.
Result<int> Crew::IndexOfCaller(const ipc::Request& request) const {
  if (!setup_.shares_gpus()) {
    if (request.local_rank < std::ssize(workers_)) return request.local_rank;
    return InvalidArgument("LOCAL_RANK is ", request.local_rank, " but this host has ",
                           Plural(std::ssize(workers_), "worker"));
  }
  if (request.world == 0) {
    return FailedPrecondition("under --share-gpus a worker is known by its RANK and WORLD_SIZE, ",
                              "but this one has not sent them");
  }
  const int first = workers_.front().page.rank();
  const int last = workers_.back().page.rank();
  if (request.rank >= first && request.rank <= last) return request.rank - first;
  return InvalidArgument("RANK is ", request.rank, " but this host has ranks ", first, "-", last);
}

Result<Admission> Crew::Attach(const ipc::Request& request) {
  MUSTER_ASSIGN_OR_RETURN(const int index, IndexOfCaller(request));
  Worker& worker = workers_[index];
  if (worker.page.status().attached()) {
    return FailedPrecondition("rank ", worker.page.rank(), " has opened its one session already");
  }
  worker.page.status().set_attached(true);
  const int device_index = setup_.device == DeviceKind::kCuda && !setup_.shares_gpus() ? index : 0;
  return Admission{{SpecOf(ToProto(layout_)), worker.page.rank(), setup_.device, device_index,
                    setup_.host.address()},
                   worker.page.descriptor()};
}

bool Crew::Tend(Clock::time_point now) {
  bool eventful = false;
  for (Worker& worker : workers_) {
    if (!worker.process) continue;
    if (!worker.page.has_ended()) eventful |= Watch(worker, *worker.process, now);
    if (Escalate(worker, *worker.process, now)) worker.process.reset();
  }
  return eventful || is_gone();
}

bool Crew::Watch(Worker& worker, Process& process, Clock::time_point now) {
  // Before the page is read, so that no last record is missed.
  const std::optional<int> wait_status = process.Poll();
  const bool eventful = worker.page.Read(now, batcher_);
  if (wait_status) OnEnded(worker, *wait_status == 0, DescribeEnding(*wait_status), now);
  return eventful || wait_status;
}

// A worker may be a shell that dies at once, while the trainer under it is saving a checkpoint. So
// the grace periods are the whole process group's.
bool Crew::Escalate(Worker& worker, Process& process, Clock::time_point now) {
  if (now >= worker.terminate_at) {
    process.SignalGroup(SIGTERM);
    process.SignalGroup(SIGCONT);  // A stopped process would not act on it.
    worker.terminate_at = Clock::time_point::max();
  }
  if (now >= worker.kill_at) process.SignalGroup(SIGKILL);
  if (!worker.page.has_ended() || (process.HasGroup() && now < worker.kill_at)) return false;
  janitor_.Forget(process.pid());
  return true;
}

void Crew::OnEnded(Worker& worker, bool succeeded, const std::string& ending,
                   Clock::time_point now) {
  const bool dead = !succeeded && !halted_;
  const std::string cause =
      dead && interrupted_by_ ? " after its agent got " + SignalName(*interrupted_by_) : "";
  worker.page.End(dead, ending + cause, batcher_);
  if (!halted_ && !interrupted_by_) {
    worker.TerminateBy(now + kErrorGrace);
    worker.KillBy(now + kFailureGrace);
  }
  if (dead) {
    Halt(DescribeDeath(layout_, worker.page.rank(), setup_.host.name(), worker.page.status()), now);
  }
}

void Crew::Halt(const std::string& failure, Clock::time_point now) {
  if (std::exchange(halted_, true)) return;
  failure_ = failure;
  for (Worker& worker : workers_) {
    if (!failure.empty()) worker.page.TellFailure(failure);
    if (interrupted_by_) continue;
    const bool gets_error = !failure.empty() && worker.page.status().attached();
    worker.TerminateBy(now + (gets_error ? kErrorGrace : seconds(0)));
    worker.KillBy(now + (failure.empty() ? kStopGrace : kFailureGrace));
  }
}

void Crew::Interrupt(int signal, Clock::time_point now) {
  const bool first = !interrupted_by_;
  if (!first && (signal != SIGINT || now - interrupted_at_ < seconds(1))) return;
  if (first) {
    interrupted_by_ = signal;
    interrupted_at_ = now;
  }
  for (Worker& worker : workers_) {
    if (!worker.process) continue;
    worker.process->SignalGroup(signal);
    worker.process->SignalGroup(SIGCONT);
    worker.KillBy(first ? now + kInterruptGrace : now);
  }
}

void Crew::Notify(int signal) const {
  for (const Worker& worker : workers_) {
    if (worker.process) worker.process->Signal(signal);
  }
}

bool Crew::is_gone() const {
  return std::ranges::none_of(workers_,
                              [](const Worker& each) { return each.process.has_value(); });
}

void Crew::AddStatuses(v1::Report& report, bool with_timings) {
  for (Worker& worker : workers_) worker.page.AddTo(report, with_timings);
}

}  // namespace muster::agent
