#include "server/daemon.h"

#include <csignal>

#include "control/first_selection.h"
#include "control/log.h"
#include "control/process.h"
#include "control/random_id.h"
#include "server/rpc/rpc_server.h"

namespace muster::server {
namespace {

constexpr size_t kTokenBytes = 32;
constexpr size_t kJobIdBytes = 8;

std::string DescribeLayout(const DaemonOptions& options) {
  return options.has_guests ? "a launcher's ranks" : Layout::Create(options.layout)->ToString();
}

// Null if the folder has none.
absl::StatusOr<std::unique_ptr<Job>> LoadJob(const JobFolder& folder) {
  if (!folder.has_database()) return nullptr;
  MUSTER_ASSIGN_OR_RETURN(Database database,
                          Database::Open(folder.database_file(), Database::Access::kRead));
  MUSTER_ASSIGN_OR_RETURN(const Records records, database.Load());
  absl::StatusOr<std::unique_ptr<Job>> job = Job::Resume(records, SteadyNow());
  if (job.ok()) return job;
  return absl::DataLossError(
      StrCat(folder.database_file().string(), " is damaged: ", job.status().message()));
}

absl::StatusOr<bool> ShouldResume(const Job* earlier, const DaemonOptions& options) {
  if (earlier == nullptr || options.fresh || earlier->lifecycle().is_ending()) return false;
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
    MUSTER_ASSIGN_OR_RETURN(const auto response, job->SetProfiling(*selection, SteadyNow()));
    for (const std::string& warning : response.warnings()) LogWarning(warning);
  }
  return job;
}

// Where and as whom the daemon serves.
struct Presence {
  Endpoint listen;  // Numeric.
  Endpoint advertised;
  std::string token = RandomId(kTokenBytes);
  std::optional<Identity> identity;
};

absl::StatusOr<Presence> ChoosePresence(const DaemonOptions& options) {
  Presence presence;
  MUSTER_ASSIGN_OR_RETURN(presence.listen, Endpoint::Parse(options.listen));
  MUSTER_ASSIGN_OR_RETURN(const auto addresses, Resolve(presence.listen.host));
  const bool meant_loopback =
      IsNumeric(presence.listen.host) || presence.listen.host == "localhost";
  const auto outward = std::ranges::find_if_not(addresses, IsLoopback);
  if (outward != addresses.end()) {
    presence.listen.host = *outward;
  } else {
    // Debian maps a machine's own name to 127.0.1.1, which is not what the user is asking for.
    MUSTER_ASSIGN_OR_RETURN(presence.listen.host,
                            meant_loopback ? addresses.front() : ReachableAddress());
  }

  presence.advertised = {presence.listen.host};
  if (!options.advertise.empty()) {
    MUSTER_ASSIGN_OR_RETURN(presence.advertised, Endpoint::Parse(options.advertise));
  } else if (IsWildcard(presence.listen.host)) {
    MUSTER_ASSIGN_OR_RETURN(presence.advertised.host, ReachableAddress());
  }
  const std::string& host = presence.advertised.host;
  if (!IsPlainLoopback(presence.listen.host) || (!IsPlainLoopback(host) && host != "localhost")) {
    MUSTER_ASSIGN_OR_RETURN(presence.identity, MakeIdentity(host));
  }
  return presence;
}

// Keeps the token, the certificate and the port, so that copies of connect.json stay good.
void KeepEarlierPresence(const JobFolder& folder, Presence& presence) {
  const absl::StatusOr<ConnectInfo> earlier = folder.ReadConnectInfo();
  if (!earlier.ok() || earlier->token.size() != presence.token.size()) return;
  presence.token = earlier->token;
  const absl::StatusOr<Endpoint> address = Endpoint::Parse(earlier->address);
  if (!address.ok() || address->host != presence.advertised.host) return;
  if (presence.listen.port == 0) {
    presence.listen.port = ProbePort({presence.listen.host, address->port}).value_or(0);
  }
  const absl::StatusOr<std::string> key = ReadSmallFile(folder.key_file());
  if (presence.identity && key.ok() && !earlier->certificate.empty()) {
    presence.identity = {earlier->certificate, *key};
  }
}

ConnectInfo ConnectInfoOf(const Presence& presence, int port) {
  Endpoint address = presence.advertised;
  if (address.port == 0) address.port = port;
  return {address.ToString(), presence.token,
          presence.identity ? presence.identity->certificate : ""};
}

void AnnounceReady(UniqueFd ready, const ConnectInfo& info) {
  const std::string json = info.ToJson();
  if (ready.valid()) std::ignore = write(ready.get(), json.data(), json.size());
}

}  // namespace

absl::StatusOr<bool> ServeJob(const JobFolder& folder, const DaemonOptions& options,
                              UniqueFd ready) {
  SignalQueue signals({SIGINT, SIGTERM, SIGHUP});
  MUSTER_RETURN_IF_ERROR(CheckLayout(options));
  MUSTER_ASSIGN_OR_RETURN(const std::optional<v1::Selection> selection, FirstSelection(options));
  MUSTER_ASSIGN_OR_RETURN(Presence presence, ChoosePresence(options));
  MUSTER_ASSIGN_OR_RETURN(const UniqueFd lock, folder.Lock());

  absl::StatusOr<std::unique_ptr<Job>> earlier = LoadJob(folder);
  if (!earlier.ok() && !options.fresh) return earlier.status();
  const Job* earlier_job = earlier.ok() ? earlier->get() : nullptr;
  const bool has_record = !earlier.ok() || earlier_job != nullptr;
  MUSTER_ASSIGN_OR_RETURN(const bool resume, ShouldResume(earlier_job, options));
  const record::Job before =
      earlier_job != nullptr ? earlier_job->lifecycle().record() : record::Job();
  if (resume) KeepEarlierPresence(folder, presence);
  if (resume && before.max_restarts() != options.max_restarts) {
    LogWarning(StrCat("the resumed job keeps its --max-restarts ", before.max_restarts()));
  }
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<Job> job,
                          resume ? std::move(earlier) : BeginJob(options, selection, before.id()));
  Coordinator coordinator(std::move(job), Coordinator::Mode::kLive);
  MUSTER_ASSIGN_OR_RETURN(const auto server, RpcServer::Start(coordinator, presence.listen,
                                                              presence.token, presence.identity));

  if (has_record && !resume) {
    MUSTER_ASSIGN_OR_RETURN(const auto aside, folder.SetRecordAside());
    LogInfo(StrCat("the earlier job's record is now in ", aside.string()));
  }
  MUSTER_ASSIGN_OR_RETURN(Database database,
                          Database::Open(folder.database_file(), Database::Access::kWrite));
  MUSTER_RETURN_IF_ERROR(coordinator.Step(database));
  const ConnectInfo info = ConnectInfoOf(presence, server->port());
  if (presence.identity) {
    MUSTER_RETURN_IF_ERROR(WritePrivateFile(folder.key_file(), presence.identity->private_key));
  }
  MUSTER_RETURN_IF_ERROR(WritePrivateFile(folder.connect_file(), info.ToJson()));
  LogInfo(StrCat(resume ? "resumed" : "began", " a job at ", info.address,
                 presence.identity ? " (TLS)" : "", ": ", DescribeLayout(options)));
  AnnounceReady(std::move(ready), info);

  while (!coordinator.IsDone()) {
    const std::optional<int> signal = signals.Take();
    MUSTER_RETURN_IF_ERROR(coordinator.Step(database));
    if (!signal) continue;
    LogInfo(StrCat("exiting on ", SignalName(*signal), "; a job that has not ended goes on"));
    break;
  }
  return coordinator.Read([](const Job& job, absl::Time /*now*/) {
    return job.lifecycle().record().state() == v1::JOB_STATE_FAILED;
  });
}

absl::Status ServeRecord(const JobFolder& folder, UniqueFd ready) {
  SignalQueue signals({SIGINT, SIGTERM, SIGHUP});
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<Job> job, LoadJob(folder));
  if (job == nullptr) return absl::NotFoundError(StrCat(folder.path().string(), " holds no job"));
  Coordinator coordinator(std::move(job), Coordinator::Mode::kReadOnly);
  MUSTER_ASSIGN_OR_RETURN(const Presence presence, ChoosePresence({}));
  MUSTER_ASSIGN_OR_RETURN(const auto server,
                          RpcServer::Start(coordinator, presence.listen, presence.token, {}));
  AnnounceReady(std::move(ready), ConnectInfoOf(presence, server->port()));
  while (!signals.Take(absl::Hours(1))) {
  }
  return absl::OkStatus();
}

}  // namespace muster::server
