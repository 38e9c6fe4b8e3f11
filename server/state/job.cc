#include "server/state/job.h"

#include "control/describe.h"
#include "control/version.h"
#include "server/diagnosis/verdict.h"
#include "server/state/report_checks.h"

namespace muster::server {
namespace {

constexpr char kJobKind[] = "job";

// A large job's log would otherwise be little else.
bool IsJoinWorthTelling(const Roster& roster) {
  return roster.num_hosts() <= 64 || roster.num_hosts() % 1024 == 0 || roster.complete();
}

// Whether a report says more than that the workers have gone on.
bool IsEventful(const v1::Report& before, const v1::Report& after) {
  return before.idle() != after.idle() || before.has_launcher() != after.has_launcher() ||
         !std::ranges::equal(before.workers(), after.workers(), {}, &v1::WorkerStatus::phase,
                             &v1::WorkerStatus::phase);
}

std::string ReleaseOf(const v1::Hello& hello) {
  constexpr size_t kMaxVersionBytes = 32;
  if (hello.version().empty()) return "a muster-worker of unknown version";
  return "muster-worker " + Printable(hello.version().substr(0, kMaxVersionBytes));
}

}  // namespace

std::unique_ptr<Job> Job::Begin(std::string id, const JobSettings& settings,
                                std::string predecessor_id) {
  return std::unique_ptr<Job>(new Job(
      Lifecycle::NewRecord(std::move(id), settings, std::move(predecessor_id)),
      settings.has_guests ? std::nullopt : std::optional(*Layout::Create(settings.layout))));
}

absl::StatusOr<std::unique_ptr<Job>> Job::Resume(const Records& records, absl::Time now) {
  if (records.empty()) return nullptr;
  record::Job record;
  MUSTER_RETURN_IF_ERROR(records.Read(kJobKind, record));
  std::optional<Layout> layout;
  if (record.has_layout() || !record.has_guests()) {
    MUSTER_ASSIGN_OR_RETURN(layout, FromProto(record.layout()));
  }
  std::unique_ptr<Job> job(new Job(record, layout));
  job->saved_record_ = std::move(record);
  MUSTER_RETURN_IF_ERROR(job->roster_.Load(records, now));
  MUSTER_RETURN_IF_ERROR(job->profiling_.Load(records, job->roster_));
  MUSTER_RETURN_IF_ERROR(job->timings_.Load(records));
  MUSTER_RETURN_IF_ERROR(job->steps_.Load(records));
  MUSTER_RETURN_IF_ERROR(job->made_groups_.Load(records, job->roster_.layout()));
  MUSTER_RETURN_IF_ERROR(job->events_.Load(records));
  MUSTER_RETURN_IF_ERROR(job->expert_loads_.Load(records));
  MUSTER_RETURN_IF_ERROR(job->stall_watch_.Load(records));
  MUSTER_RETURN_IF_ERROR(job->sampler_.Load(records));
  job->facts_.Load(records);
  job->rendezvous_.Load(records);
  return job;
}

absl::Status Job::OnHello(const v1::Hello& hello, absl::Time now) {
  if (hello.protocol() != v1::PROTOCOL_1) {
    return absl::FailedPreconditionError(
        StrCat(ReleaseOf(hello), " speaks protocol ", hello.protocol(), ", and musterd ", Version(),
               " protocol ", v1::PROTOCOL_1, "; use one release for both"));
  }
  if (!hello.job_id().empty() && hello.job_id() != lifecycle_.record().id()) {
    // A daemon that has merely lost its folder must not take the training down.
    return hello.job_id() == lifecycle_.record().predecessor_id()
               ? absl::AbortedError("this agent's job was set aside for a new one")
               : absl::FailedPreconditionError("the daemon in this folder has another job");
  }
  MUSTER_RETURN_IF_ERROR(CheckHello(hello));
  const AgentId agent = {hello.agent_id()};
  if (lifecycle_.is_ending() && roster_.Find(agent) == nullptr) {
    return absl::UnavailableError("the job in this folder has ended");
  }
  if (hello.is_spare() && hello.job_id().empty() && !roster_.has_guests() &&
      !roster_.HasHost(hello.host().name())) {
    MUSTER_RETURN_IF_ERROR(spares_.Admit(hello, now));
    Tell(StrCat("host ", hello.host().name(), " is a spare"));
    if (lifecycle_.record().max_restarts() == 0) {
      Warn("a spare is of no use without --max-restarts");
    }
    *MessageTo(agent).mutable_directive() = DirectiveForSpares();
    urgent_ = true;
    return absl::OkStatus();
  }
  MUSTER_ASSIGN_OR_RETURN(const Roster::Admission admission, roster_.Admit(hello, now));
  const Host& host = *roster_.Find(agent);
  if (admission == Roster::Admission::kReplaced) lifecycle_.RestartForNewAgent(host);
  if (admission == Roster::Admission::kJoined && IsJoinWorthTelling(roster_)) {
    Tell(StrCat("host ", host.name(), " joined",
                roster_.has_guests() ? ""
                                     : StrCat(" with ", Plural(host.num_workers(), "worker"), " (",
                                              roster_.num_joined(), " of ", roster_.world(), ")")));
    if (!roster_.has_guests()) {
      for (const std::string& warning : roster_.warnings()) Alert(warning);
    }
  }
  if (hello.version() != Version()) {
    Warn(StrCat(ReleaseOf(hello), " has joined musterd ", Version()));
  }
  needs_directive_.insert(agent);
  urgent_ = true;
  return absl::OkStatus();
}

absl::Status Job::OnReport(const AgentId& agent, const v1::Report& report, absl::Time now) {
  if (spares_.Hear(agent, now)) return absl::OkStatus();
  if (roster_.has_guests() && roster_.Find(agent) != nullptr) {
    return OnGuestsReport(agent, report, now);
  }
  MUSTER_ASSIGN_OR_RETURN(const bool current, IsCurrent(agent, report.generation()));
  if (!current) return absl::OkStatus();
  const Host& host = *roster_.Find(agent);
  absl::Status valid = CheckReport(report, [&](int rank) { return roster_.HostOf(rank) == &host; });
  if (!report.workers().empty() && report.workers_size() != host.num_workers()) {
    valid = absl::InvalidArgumentError("it has the wrong number of workers");
  }
  if (!valid.ok()) return Refusal(host, valid);
  Take(agent, report, now);
  return absl::OkStatus();
}

absl::Status Job::Refusal(const Host& host, const absl::Status& fault) {
  return absl::InvalidArgumentError(
      StrCat("the report from host ", host.name(), " is refused: ", fault.message()));
}

void Job::Take(const AgentId& agent, const v1::Report& report, absl::Time now) {
  const Host& host = *roster_.Find(agent);
  const bool eventful = IsEventful(host.report(), report);
  if (report.has_found_layout()) ConsiderLayout(host, report.found_layout());
  if (roster_.Record(agent, report, now)) {
    for (const std::string& name : report.batch().names()) profiling_.AddName(name);
    for (const v1::StepSummary& step : report.batch().steps()) {
      steps_.Add(report.generation(), step);
    }
    for (const v1::MadeGroup& group : report.batch().groups()) {
      made_groups_.Add(group, roster_.layout());
    }
    expert_loads_.Add(report.batch());
    stacks_.Add(report.batch());
    sampler_.Add(report.batch());
    if (!timings_.Add(report.batch(), report.generation(), host.clock_offset + date_offset_)) {
      Warn("there is no room for more timings; `muster profile reset` makes some");
    }
  }
  if (report.has_facts()) facts_.Set(host.name(), report.facts());
  stall_watch_.OnReport(host, roster_);
  if (report.has_batch()) MessageTo(agent).set_stored_batch(host.saved.last_batch());
  if (eventful) NoticeFailure(host, now);
  // Its agent sends no more timings until this is stored, and a change may be waiting for those.
  urgent_ |= eventful || report.owes_timings();
}

absl::Status Job::OnStoreRequest(const AgentId& agent, const v1::StoreRequest& request) {
  MUSTER_ASSIGN_OR_RETURN(const bool current, IsCurrent(agent, request.generation()));
  if (!current) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(auto answers, rendezvous_.Handle(agent, request, roster_.world()));
  for (auto& [waiter, reply] : answers) *MessageTo(waiter).mutable_store_reply() = std::move(reply);
  urgent_ |= !answers.empty();
  return absl::OkStatus();
}

void Job::OnDisconnect(const AgentId& agent) {
  spares_.Remove(agent);
  const Host* host = roster_.Find(agent);
  if (host == nullptr) return;
  if (!lifecycle_.has_ended() && !host->report().idle()) {
    Alert(StrCat("lost the connection to host ", host->name()));
  }
  roster_.Disconnect(agent);
}

absl::StatusOr<v1::SetProfilingResponse> Job::SetProfiling(const v1::Selection& selection,
                                                           absl::Time now,
                                                           const v1::Caller& caller) {
  MUSTER_RETURN_IF_ERROR(CheckNotEnded());
  if (IsRepeated(caller)) return profiling_.Receipt(roster_);
  MUSTER_ASSIGN_OR_RETURN(auto response, profiling_.Set(selection, roster_, now));
  NoteChange("profiling is " + DescribeSelection(profiling_.scheduled().selection()), caller);
  all_need_directives_ = true;
  return response;
}

absl::Status Job::ResetTimings(const v1::Caller& caller) {
  MUSTER_RETURN_IF_ERROR(CheckNotEnded());
  if (IsRepeated(caller)) return absl::OkStatus();
  timings_.Clear();
  expert_loads_.Clear();
  NoteChange("the timings are cleared", caller);
  return absl::OkStatus();
}

void Job::Stop(const v1::Caller& caller) {
  if (!lifecycle_.is_ending()) NoteChange("the job is to stop", caller);
  lifecycle_.Stop();
}

Job::Effects Job::Advance(absl::Time now, absl::Time date) {
  NoteLifecycle();  // Twice, since a failure and its restart may fall within one call.
  CallInSpares(now);
  if (lifecycle_.Advance(roster_, now)) BeginGeneration();
  NoteLifecycle();
  WatchForStalls(now);
  date_offset_ = date - now;

  Changes& changes = effects_.changes;
  roster_.Save(changes);
  rendezvous_.Save(changes);
  profiling_.Save(changes);
  timings_.Save(changes);
  steps_.Save(changes);
  made_groups_.Save(changes);
  expert_loads_.Save(changes);
  facts_.Save(changes);
  stall_watch_.Save(changes);
  sampler_.Save(changes);
  for (v1::Event& event : effects_.events) {
    const google::protobuf::Duration since_epoch = ToProto(date - absl::UnixEpoch());
    event.mutable_time()->set_seconds(since_epoch.seconds());
    event.mutable_time()->set_nanos(since_epoch.nanos());
    events_.Add(event, changes);
  }

  SendDirectives();
  urgent_ = false;
  return std::exchange(effects_, {});
}

// Silence counts only from the start of the restart. Until then the host may well be training, or
// it was the daemon that was cut off.
void Job::CallInSpares(absl::Time now) {
  const bool is_restarting =
      lifecycle_.record().order() == v1::ORDER_HALT && !lifecycle_.is_ending();
  restarting_since_ = is_restarting ? std::min(restarting_since_, now) : absl::InfiniteFuture();
  if (now - restarting_since_ < roster_.patience()) return;
  for (const Host* host : roster_.HostsInOrder()) {
    if (!roster_.IsLost(*host, now)) continue;
    const std::string lost = host->name();
    if (const Host* spare = spares_.Replace(*host, roster_, now)) {
      Tell(StrCat("spare ", spare->name(), " takes the ranks of host ", lost));
      needs_directive_.insert(spare->agent());
    }
  }
}

void Job::BeginGeneration() {
  roster_.ForgetWorkers();
  rendezvous_.Clear();
  profiling_.BeginGeneration();
  made_groups_.Clear();
  stall_watch_.BeginGeneration();
  sampler_.Clear();
  stacks_ = {};
  // Each generation finds its own layout, and starts from the same.
  if (lifecycle_.record().layout_generation() > 0) UseStatedLayout(roster_.world());
}

bool Job::IsRepeated(const v1::Caller& caller) const {
  const auto is_same = [&](const v1::Event& unsaved) {
    return !caller.call_id().empty() && unsaved.caller().call_id() == caller.call_id();
  };
  return events_.HasChange(caller) || std::ranges::any_of(effects_.events, is_same);
}

absl::Status Job::CheckNotEnded() const {
  return lifecycle_.has_ended() ? absl::FailedPreconditionError("the job has ended")
                                : absl::OkStatus();
}

absl::StatusOr<bool> Job::IsCurrent(const AgentId& agent, int64_t generation) const {
  if (roster_.Find(agent) == nullptr) {
    return absl::FailedPreconditionError("this agent is no longer part of the job");
  }
  const int64_t current = lifecycle_.record().generation();
  // A message from the generation just before may have crossed the directive that ended it.
  if (generation == current || (generation == current - 1 && generation > 0)) {
    return generation == current;
  }
  return absl::FailedPreconditionError(
      StrCat("the agent is in generation ", generation, ", but the job is in ", current));
}

void Job::NoticeFailure(const Host& host, absl::Time now) {
  const auto& workers = host.report().workers();
  const auto dead = std::ranges::find(workers, v1::WORKER_PHASE_DEAD, &v1::WorkerStatus::phase);
  if (dead == workers.end()) return;
  // Reports can overtake each other, above all when the daemon has been away.
  const v1::Failure& blamed = lifecycle_.record().failure();
  const Host* blamed_host = blamed.has_rank() ? roster_.HostOf(blamed.rank()) : nullptr;
  const bool is_truer_cause = !lifecycle_.current_failure().empty() && blamed_host != nullptr &&
                              blamed_host->worker(blamed.rank()).lost_peer() && !dead->lost_peer();
  const bool is_first =
      lifecycle_.record().order() == v1::ORDER_RUN && lifecycle_.current_failure().empty();
  if (!is_first && !is_truer_cause) return;
  for (const auto& [name, other] : roster_.hosts()) {
    if (other.report().hands_over()) return lifecycle_.RestartForNewAgent(other);
  }

  v1::Failure failure;
  failure.set_rank(host.RankAt(static_cast<int>(dead - workers.begin())));
  failure.set_host(host.name());
  std::string message = DescribeDeath(roster_.layout(), failure.rank(), host.name(), *dead);
  // A host that goes down reports nothing, and the first to complain is one of its peers.
  for (const Host* other : roster_.HostsInOrder()) {
    const bool unreachable =
        roster_.HasRanks(*other) &&
        roster_.StateOf(other->first_rank(), now) == v1::RANK_STATE_UNREACHABLE;
    // Only a session can tell that it has lost a peer.
    if (!unreachable || (dead->attached() && !dead->observed() && !dead->lost_peer())) continue;
    message += StrCat(", while host ", other->name(), " was unreachable");
    break;
  }
  failure.set_message(message);
  if (const std::optional<v1::Failure> cause = FindEarlyExit(roster_, failure.rank())) {
    const bool is_another = cause->rank() != failure.rank();
    failure = *cause;
    if (is_another) failure.set_message(StrCat(cause->message(), ", and then ", message));
  }
  if (is_truer_cause) {
    Alert("the cause was earlier: " + message);
    lifecycle_.Reblame(std::move(failure));
  } else {
    lifecycle_.Fail(std::move(failure), /*may_restart=*/!host.report().leaving());
  }
}

void Job::NoteLifecycle() {
  const record::Job& record = lifecycle_.record();
  if (record.SerializeAsString() == saved_record_.SerializeAsString()) return;
  Announce(saved_record_);
  all_need_directives_ |= record.order() != saved_record_.order() ||
                          record.failed_generation() != saved_record_.failed_generation();
  effects_.changes.Put(kJobKind, "", saved_record_ = record);
}

void Job::Announce(const record::Job& before) {
  const record::Job& record = lifecycle_.record();
  if (record.failed_generation() != before.failed_generation()) {
    Alert(record.failure().message());
  }
  if (record.state() == before.state() && record.order() == before.order()) return;
  if (record.order() == v1::ORDER_HALT && !record.stop_requested()) {
    const bool failed = record.state() == v1::JOB_STATE_FAILED;
    Alert(StrCat(failed ? "the job has failed: " : "restarting: ", record.failure().message()));
  } else if (record.order() == v1::ORDER_HALT) {
    Tell("stopping, on request");
  } else if (record.state() == v1::JOB_STATE_RUNNING) {
    Tell(StrCat("generation ", record.generation(), " is running"));
  } else if (record.state() == v1::JOB_STATE_FINISHED) {
    Tell("the job has finished");
  }
}

v1::Event& Job::Note(v1::EventKind kind, const std::string& message) {
  v1::Event& event = effects_.events.emplace_back();
  event.set_generation(lifecycle_.record().generation());
  event.set_kind(kind);
  event.set_message(Printable(message));
  return event;
}

void Job::NoteChange(const std::string& change, const v1::Caller& caller) {
  *Note(v1::EVENT_KIND_CHANGE, change).mutable_caller() = caller;
}

v1::DaemonMessage& Job::MessageTo(const AgentId& agent) {
  return effects_.messages.emplace_back(agent, v1::DaemonMessage()).second;
}

}  // namespace muster::server
