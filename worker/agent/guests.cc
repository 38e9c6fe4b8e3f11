#include "worker/agent/guests.h"

#include <sys/wait.h>

#include <csignal>

#include "common/errors.h"
#include "control/describe.h"
#include "control/gpus.h"
#include "control/options.h"
#include "control/process.h"

namespace muster::agent {
namespace {

// Orders endings that are noticed together. A rank's peers exit with an error once it has gone, and
// its launcher sends them SIGTERM.
int SuspicionOf(int wait_status) {
  if (!WIFSIGNALED(wait_status)) return wait_status == 0 ? 0 : 2;
  return WTERMSIG(wait_status) == SIGTERM ? 1 : 3;
}

}  // namespace

Result<int> Guests::Admit(int rank, int world, pid_t pid, Clock::time_point now) {
  if (rank >= world || world > kMaxWorldSize) {
    return InvalidArgument("rank ", rank, " of ", world, " is not valid; a world has 1 to ",
                           kMaxWorldSize, " ranks");
  }
  Tend(now);
  if (guests_.contains(rank) || world != world_ || (are_gone() && !failure_.empty())) {
    if (!are_gone() && failure_.empty() && !first_unexplained_) {
      return Error(StatusCode::kCancelled, "rank ", rank, " of ", world,
                   " does not belong to the job that is running on this host");
    }
    for (auto& [old_rank, guest] : guests_) {
      if (!guest.page.has_ended()) guest.page.End(/*is_dead=*/false, "was replaced", batcher_);
    }
    guests_.clear();
    ++launch_;
    world_ = world;
    layout_ = *Layout::Create({.world = world});
    first_unexplained_.reset();
    failure_.clear();
  }
  if (guests_.size() == kMaxWorkersPerHost) {
    return Error(StatusCode::kResourceExhausted, "a host has ", kMaxWorkersPerHost,
                 " ranks at most");
  }
  absl::StatusOr<WorkerPage> page = WorkerPage::Create(rank);
  if (!page.ok()) return Error(StatusCode::kInternal, page.status().message());
  Guest& guest = guests_.emplace(rank, Guest{*std::move(page), GuestProcess(pid)}).first->second;
  guest.device.set_name("cpu");
  guest.page.status().set_pid(pid);
  guest.page.status().set_attached(true);
  guest.page.status().set_phase(v1::WORKER_PHASE_RUNNING);
  return guest.page.descriptor();
}

void Guests::Direct(const v1::Directive& directive, const std::string& address) {
  const v1::Assignment& assignment = directive.assignment();
  if (!directive.has_assignment() || assignment.launch() != launch_) return;
  if (absl::StatusOr<Layout> layout = FromProto(assignment.layout()); layout.ok()) {
    layout_ = *layout;
  }
  for (int index = 0; index < assignment.ranks_size(); ++index) {
    const auto guest = guests_.find(assignment.ranks(index));
    if (guest != guests_.end()) guest->second.page.Direct(directive, index, address);
  }
  if (!directive.failure().empty()) Fail(directive.failure());
}

bool Guests::Tend(Clock::time_point now) {
  bool eventful = false;
  Guest* suspect = nullptr;
  for (auto& [rank, guest] : guests_) {
    if (guest.page.has_ended()) continue;
    eventful |= Watch(guest, now);
    if (guest.suspicion > (suspect != nullptr ? suspect->suspicion : 0)) suspect = &guest;
  }
  if (suspect != nullptr) {
    BlameUnexplained();  // A launcher ends the others once one has failed.
    Blame(suspect->page);
  }
  return eventful;
}

bool Guests::Watch(Guest& guest, Clock::time_point now) {
  const Page& page = *guest.page;
  // Before the page is read, so that no last record is missed.
  std::optional<GuestProcess::Ending> ending = guest.process.Poll();
  const uint32_t exit_status = page.exit_status;
  bool eventful = guest.page.Read(now, batcher_);
  if (const uint64_t version = page.gpu.version(); version != guest.device_version) {
    if (const std::optional<GpuRecord> gpu = page.gpu.Read()) {
      guest.device =
          ToProto(Gpu{gpu->index, Printable(gpu->uuid.view()), Printable(gpu->pci_bus_id.view())});
      guest.device_version = version;
      eventful = true;
    }
  }
  if (!ending && (guest.process.is_visible() || exit_status == 0)) return eventful;

  std::optional<int> status = ending ? ending->wait_status : std::nullopt;
  if (!status && exit_status != 0) status = W_EXITCODE((exit_status - 1) & 0xFF, 0);
  guest.page.End(/*is_dead=*/false, status ? DescribeEnding(*status) : kUnknownEnding, batcher_);
  if (!status && !first_unexplained_) first_unexplained_ = guest.page.rank();
  guest.suspicion = SuspicionOf(status.value_or(0));
  return true;
}

void Guests::BlameUnexplained() {
  if (first_unexplained_) Blame(guests_.at(*first_unexplained_).page);
}

// Only the first to end badly is dead.
void Guests::Blame(WorkerPage& page) {
  if (!failure_.empty() || is_stopping_ || !layout_) return;
  page.status().set_phase(v1::WORKER_PHASE_DEAD);
  Fail(DescribeDeath(*layout_, page.rank(), host_, page.status()));
}

// Only a session looks at it. Ending the workers is their launcher's business.
void Guests::Fail(const std::string& failure) {
  if (!failure_.empty()) return;
  failure_ = failure;
  for (auto& [rank, guest] : guests_) guest.page.TellFailure(failure);
}

void Guests::Signal(int signal) const {
  for (const auto& [rank, guest] : guests_) guest.process.Signal(signal);
}

bool Guests::are_gone() const {
  return std::ranges::all_of(guests_,
                             [](const auto& each) { return each.second.page.has_ended(); });
}

std::vector<int> Guests::descriptors() const {
  std::vector<int> descriptors;
  for (const auto& [rank, guest] : guests_) {
    if (!guest.page.has_ended()) descriptors.push_back(guest.process.descriptor());
  }
  return descriptors;
}

void Guests::AddTo(v1::Report& report, bool with_timings) {
  for (auto& [rank, guest] : guests_) {
    v1::Guests& guests = *report.mutable_guests();
    guests.set_launch(launch_);
    guests.set_world(world_);
    guests.add_ranks(rank);
    *guests.add_devices() = guest.device;
    guest.page.AddTo(report, with_timings);
  }
}

}  // namespace muster::agent
