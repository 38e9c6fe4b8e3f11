#include "worker/agent/crew.h"

#include <fcntl.h>

#include <csignal>

#include "common/errors.h"

namespace muster::agent {
namespace {

using std::chrono::seconds;

// How long a worker has to act on an error before SIGTERM, and on a signal before SIGKILL.
constexpr seconds kErrorGrace(2);
constexpr seconds kFailureGrace(5);
constexpr seconds kStopGrace(10);
constexpr seconds kInterruptGrace(30);  // As torchrun's, and long enough for a small checkpoint.

Selection ForPage(const v1::ScheduledSelection& scheduled, bool selected) {
  const v1::Selection& selection = scheduled.selection();
  Selection page = {.revision = scheduled.revision(),
                    .target_step = scheduled.target_step(),
                    .window_steps = selection.steps(),
                    .window_ns = absl::ToInt64Nanoseconds(FromProto(selection.duration())),
                    .every = selection.every(),
                    .enabled = static_cast<uint8_t>(selected),
                    .all = static_cast<uint8_t>(selection.ops().empty())};
  for (const std::string& op : selection.ops()) {
    if (page.num_ops < kMaxSelectedOps) page.ops[page.num_ops++] = Name::From(op);
  }
  return page;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Crew>> Crew::Launch(const Setup& setup, const AgentAddress& agent,
                                                   const v1::Directive& directive,
                                                   const Janitor& janitor) {
  MUSTER_ASSIGN_OR_RETURN(Layout layout, FromProto(directive.assignment().layout()));
  std::unique_ptr<Crew> crew(new Crew(setup, std::move(layout), janitor));
  for (int local_rank = 0; local_rank < setup.num_workers(); ++local_rank) {
    MUSTER_ASSIGN_OR_RETURN(ipc::SharedPage page, ToAbsl(ipc::SharedPage::Create()));
    const int rank = directive.assignment().first_rank() + local_rank;
    PageReader reader(*page, rank);
    crew->workers_.push_back({rank, std::move(page), std::move(reader)});
  }
  crew->Select(directive);
  for (int local_rank = 0; Worker & worker : crew->workers_) {
    const SpawnOptions options = {
        setup.command,
        WorkerEnvironment(directive, crew->layout_, local_rank++, setup.num_workers(), agent)};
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
    const std::filesystem::path path = setup_.log_dir / StrCat("rank-", worker.rank, ".log");
    log = UniqueFd(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (!log.valid()) return ErrnoError(StrCat("cannot open ", path.string()));
    options.descriptors = {{STDOUT_FILENO, log.get()}, {STDERR_FILENO, log.get()}};
  }
  MUSTER_ASSIGN_OR_RETURN(Process process, Process::Spawn(options));
  janitor_.Watch(process.pid());
  worker.status.set_pid(process.pid());
  worker.status.set_phase(v1::WORKER_PHASE_RUNNING);
  worker.process = std::move(process);
  return absl::OkStatus();
}

void Crew::Select(const v1::Directive& directive) {
  const uint64_t revision = directive.selection().revision();
  if (revision == std::exchange(selection_revision_, revision)) return;
  for (int i = 0; i < std::min<int64_t>(std::ssize(workers_), directive.selected_size()); ++i) {
    workers_[i].page->selection.Write(ForPage(directive.selection(), directive.selected(i)));
  }
}

Result<Crew::Attachment> Crew::Attach(int local_rank) {
  if (local_rank >= std::ssize(workers_)) {
    return InvalidArgument("LOCAL_RANK is ", local_rank, " but this host has ",
                           Plural(std::ssize(workers_), "worker"));
  }
  Worker& worker = workers_[local_rank];
  if (worker.status.attached()) {
    return FailedPrecondition("rank ", worker.rank, " has opened its one session already");
  }
  worker.status.set_attached(true);
  const int device_index = setup_.device == DeviceKind::kCuda ? local_rank : 0;
  return Attachment{
      {SpecOf(ToProto(layout_)), worker.rank, setup_.device, device_index, setup_.host.address()},
      worker.page.descriptor()};
}

bool Crew::Tend(Clock::time_point now, Batcher& batcher) {
  bool eventful = false;
  for (Worker& worker : workers_) {
    if (!worker.process) continue;
    if (worker.status.ending().empty()) eventful |= Watch(worker, *worker.process, now, batcher);
    if (Escalate(worker, *worker.process, now)) worker.process.reset();
  }
  return eventful || is_gone();
}

bool Crew::Watch(Worker& worker, Process& process, Clock::time_point now, Batcher& batcher) {
  const v1::WorkerStatus before = worker.status;
  // Before the page is read, so that no last record is missed.
  const std::optional<int> wait_status = process.Poll();
  worker.reader.Read(now, worker.status, batcher);
  if (wait_status) {
    worker.reader.Close(batcher);
    OnEnded(worker, *wait_status == 0, DescribeEnding(*wait_status), now);
  } else {
    worker.status.set_phase(worker.reader.IsFrozen(now) ? v1::WORKER_PHASE_FROZEN
                                                        : v1::WORKER_PHASE_RUNNING);
  }
  return worker.status.phase() != before.phase() ||
         worker.status.applied_revision() != before.applied_revision() ||
         (worker.status.step_ns() > 0 && before.step_ns() == 0);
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
  if (worker.status.ending().empty() || (process.HasGroup() && now < worker.kill_at)) return false;
  janitor_.Forget(process.pid());
  return true;
}

void Crew::OnEnded(Worker& worker, bool succeeded, std::string ending, Clock::time_point now) {
  const bool dead = !succeeded && !halted_;
  if (dead && interrupted_by_) {
    ending += StrCat(" after its agent got ", SignalName(*interrupted_by_));
  }
  worker.status.set_ending(Printable(ending));
  worker.status.set_phase(dead ? v1::WORKER_PHASE_DEAD : v1::WORKER_PHASE_FINISHED);
  if (!halted_ && !interrupted_by_) {
    worker.TerminateBy(now + kErrorGrace);
    worker.KillBy(now + kFailureGrace);
  }
  if (dead) Halt(DescribeDeath(layout_, worker.rank, setup_.host.name(), worker.status), now);
}

void Crew::Halt(const std::string& failure, Clock::time_point now) {
  if (std::exchange(halted_, true)) return;
  failure_ = failure;
  for (Worker& worker : workers_) {
    if (!failure.empty()) worker.page->failure.Write(FailureText::From(failure));
    if (interrupted_by_) continue;
    const bool gets_error = !failure.empty() && worker.status.attached();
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
  for (Worker& worker : workers_) {
    v1::WorkerStatus& status = *report.add_workers() = worker.status;
    if (with_timings) worker.acknowledged = {status.applied_revision(), status.applied_step()};
    status.set_applied_revision(worker.acknowledged.first);
    status.set_applied_step(worker.acknowledged.second);
  }
}

}  // namespace muster::agent
