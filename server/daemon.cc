#include "server/daemon.h"

#include <csignal>

#include "control/first_selection.h"
#include "control/log.h"
#include "control/process.h"
#include "control/random_id.h"
#include "control/slurm.h"
#include "server/http/monitor.h"
#include "server/presence.h"
#include "server/rpc/rpc_server.h"

namespace muster::server {
namespace {

constexpr size_t kJobIdBytes = 8;
// Slurm may send SIGTERM to all of a job's processes at once. Workers then have 30 s to save.
constexpr absl::Duration kSlurmGrace = absl::Seconds(35);

std::string DescribeLayout(const DaemonOptions& options) {
  return options.has_guests ? "a launcher's ranks" : Layout::Create(options.layout)->ToString();
}

// Null if the folder has none.
absl::StatusOr<std::unique_ptr<Job>> LoadJob(const JobFolder& folder, absl::Time last_heard) {
  if (!folder.has_database()) return nullptr;
  MUSTER_ASSIGN_OR_RETURN(Database database,
                          Database::Open(folder.database_file(), Database::Access::kRead));
  MUSTER_ASSIGN_OR_RETURN(const Records records, database.Load());
  absl::StatusOr<std::unique_ptr<Job>> job = Job::Resume(records, last_heard);
  if (job.ok()) return job;
  return absl::DataLossError(
      StrCat(folder.database_file().string(), " is damaged: ", job.status().message()));
}

absl::StatusOr<bool> ShouldResume(const Job* earlier, const DaemonOptions& options, bool stays) {
  if (earlier == nullptr || options.fresh) return false;
  if (earlier->lifecycle().is_ending()) return stays;
  const Roster& roster = earlier->roster();
  if (roster.has_guests() && options.has_guests) return true;
  if (!roster.has_guests() && !options.has_guests) {
    // The layout may since have been found, and either may be given.
    const Layout layout = *Layout::Create(options.layout);
    const auto stated = FromProto(earlier->lifecycle().record().stated_layout());
    if (roster.layout() == layout || (stated.ok() && *stated == layout)) return true;
  }
  if (!roster.complete()) return false;
  if (roster.has_guests()) {
    return absl::FailedPreconditionError(
        "the folder holds an unfinished job of `muster exec`; pass --guests to resume it, or "
        "--fresh to set it aside");
  }
  return absl::FailedPreconditionError(StrCat(
      "the folder holds an unfinished job with ", roster.layout().ToString(), ", not ",
      DescribeLayout(options), "; give its layout to resume it, or --fresh to set it aside"));
}

absl::StatusOr<std::unique_ptr<Job>> BeginJob(const DaemonOptions& options,
                                              const std::optional<v1::Selection>& selection,
                                              const std::string& predecessor_id) {
  std::unique_ptr<Job> job = Job::Begin(
      RandomId(kJobIdBytes),
      {options.layout, options.max_restarts, options.has_guests, !options.declares_layout},
      predecessor_id);
  if (selection) {
    v1::Caller starter;
    starter.set_user(UserAtHost());
    MUSTER_ASSIGN_OR_RETURN(const auto response,
                            job->SetProfiling(*selection, SteadyNow(), starter));
    for (const std::string& warning : response.warnings()) LogWarning(warning);
  }
  return job;
}

void AnnounceReady(UniqueFd ready, const ConnectInfo& info) {
  const std::string json = info.ToJson();
  if (ready.valid()) std::ignore = write(ready.get(), json.data(), json.size());
}

absl::Status Coordinate(Coordinator& coordinator, Database& database, SignalQueue& signals) {
  bool may_stay = !SlurmNodeName().empty();
  absl::Time deadline = absl::InfiniteFuture();
  while (!coordinator.IsDone()) {
    std::optional<int> signal = signals.Take();
    MUSTER_RETURN_IF_ERROR(coordinator.Step(database));
    if (signal == SIGTERM && std::exchange(may_stay, false)) {
      LogInfo(StrCat("staying for up to ", kSlurmGrace, " after SIGTERM, to record the job's end"));
      deadline = SteadyNow() + kSlurmGrace;
      continue;
    }
    if (SteadyNow() >= deadline) signal = SIGTERM;
    if (!signal) continue;
    LogInfo(StrCat("exiting on ", SignalName(*signal), "; a job that has not ended goes on"));
    break;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> ServeJob(const JobFolder& folder, const DaemonOptions& options, bool stays,
                              UniqueFd ready) {
  SignalQueue signals({SIGINT, SIGTERM, SIGHUP});
  MUSTER_RETURN_IF_ERROR(CheckLayout(options));
  MUSTER_ASSIGN_OR_RETURN(const std::optional<v1::Selection> selection, FirstSelection(options));
  MUSTER_ASSIGN_OR_RETURN(Presence presence, Presence::Choose(options, folder.credentials()));
  MUSTER_ASSIGN_OR_RETURN(const UniqueFd lock, folder.Lock());

  absl::StatusOr<std::unique_ptr<Job>> earlier = LoadJob(folder, SteadyNow());
  if (!earlier.ok() && !options.fresh) return earlier.status();
  const Job* earlier_job = earlier.ok() ? earlier->get() : nullptr;
  const bool has_record = !earlier.ok() || earlier_job != nullptr;
  MUSTER_ASSIGN_OR_RETURN(const bool resume, ShouldResume(earlier_job, options, stays));
  const bool is_over = resume && earlier_job->lifecycle().is_ending();
  const record::Job before =
      earlier_job != nullptr ? earlier_job->lifecycle().record() : record::Job();
  if (resume) presence.KeepEarlier(folder);
  if (resume && before.max_restarts() != options.max_restarts) {
    LogWarning(StrCat("the resumed job keeps its --max-restarts ", before.max_restarts()));
  }
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<Job> job,
                          resume ? std::move(earlier) : BeginJob(options, selection, before.id()));
  if (options.stall_after_seconds > 0) {
    job->set_stall_after(absl::Seconds(options.stall_after_seconds));
  }
  Coordinator coordinator(std::move(job),
                          stays ? Coordinator::Mode::kStaying : Coordinator::Mode::kLive);
  // It outlives the RpcServer, whose end releases the requests that wait for a change.
  MUSTER_ASSIGN_OR_RETURN(const auto monitor, Monitor::Start(coordinator, options.http, presence));
  MUSTER_ASSIGN_OR_RETURN(const auto server, RpcServer::Start(coordinator, presence.listen,
                                                              presence.token, presence.identity));

  if (has_record && !resume) {
    MUSTER_ASSIGN_OR_RETURN(const auto aside, folder.SetRecordAside());
    LogInfo(StrCat("the earlier job's record is now in ", aside.string()));
  }
  MUSTER_ASSIGN_OR_RETURN(Database database,
                          Database::Open(folder.database_file(), Database::Access::kWrite));
  MUSTER_RETURN_IF_ERROR(coordinator.Step(database));
  const ConnectInfo info = presence.ConnectInfoAt(server->port());
  Monitor::Withdraw(folder.path());
  if (monitor) MUSTER_RETURN_IF_ERROR(monitor->Publish(folder.path()));
  MUSTER_RETURN_IF_ERROR(WriteCredentials(
      folder.path(), info, presence.has_given_identity ? std::nullopt : presence.identity));
  LogInfo(StrCat(resume ? "resumed" : "began", " a job at ", info.address,
                 presence.identity ? " (TLS)" : "", ": ",
                 is_over ? "it has ended, and --stay begins no other" : DescribeLayout(options)));
  if (monitor) {
    LogInfo(StrCat("the live page is at ", monitor->url(), ", and its token in ",
                   (folder.path() / Monitor::kViewerTokenFile).string()));
  }
  AnnounceReady(std::move(ready), info);

  MUSTER_RETURN_IF_ERROR(Coordinate(coordinator, database, signals));
  return !stays && coordinator.Read([](const Job& job, absl::Time /*now*/) {
    return job.lifecycle().record().state() == v1::JOB_STATE_FAILED;
  });
}

absl::Status ServeRecord(const JobFolder& folder, const std::string& http, UniqueFd ready) {
  SignalQueue signals({SIGINT, SIGTERM, SIGHUP});
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<Job> job, LoadJob(folder, absl::InfinitePast()));
  if (job == nullptr) return absl::NotFoundError(StrCat(folder.path().string(), " holds no job"));
  Coordinator coordinator(std::move(job), Coordinator::Mode::kReadOnly);
  MUSTER_ASSIGN_OR_RETURN(const Presence presence, Presence::Choose({}, {}));
  MUSTER_ASSIGN_OR_RETURN(const auto server,
                          RpcServer::Start(coordinator, presence.listen, presence.token, {}));
  MUSTER_ASSIGN_OR_RETURN(const auto monitor, Monitor::Start(coordinator, http, presence));
  if (monitor) LogInfo(StrCat("the page is at ", monitor->url()));
  AnnounceReady(std::move(ready), presence.ConnectInfoAt(server->port()));
  while (!signals.Take(absl::Hours(1))) {
  }
  return absl::OkStatus();
}

}  // namespace muster::server
