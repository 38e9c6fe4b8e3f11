#include "server/state/job.h"

namespace muster::server {
namespace {

constexpr char kJobKind[] = "job";

absl::Status CheckReport(const v1::Report& report, const Host& host, bool has_ranks) {
  const auto owns = [&](int rank) {
    return has_ranks && rank >= host.first_rank() && rank < host.first_rank() + host.num_workers();
  };
  const v1::Batch& batch = report.batch();
  bool valid = report.workers().empty() || report.workers_size() == host.num_workers();
  for (const v1::TimingSum& sum : batch.sums()) valid &= owns(sum.rank());
  for (const auto& [rank, count] : batch.dropped()) valid &= owns(rank);
  for (const v1::TimingSeries& series : batch.series()) {
    valid &= owns(series.rank()) && series.bytes_size() == series.steps_size() &&
             series.durations_ns_size() == series.steps_size();
  }
  if (valid) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StrCat("the report from host ", host.name(), " is malformed, or covers others' ranks"));
}

// Whether a report says more than that the workers have gone on.
bool IsEventful(const v1::Report& before, const v1::Report& after) {
  return before.idle() != after.idle() ||
         !std::ranges::equal(before.workers(), after.workers(), {}, &v1::WorkerStatus::phase,
                             &v1::WorkerStatus::phase);
}

}  // namespace

std::unique_ptr<Job> Job::Begin(std::string id, const Layout& layout, int max_restarts,
                                std::string predecessor_id) {
  return std::unique_ptr<Job>(
      new Job(Lifecycle::NewRecord(std::move(id), layout, max_restarts, std::move(predecessor_id)),
              layout));
}

absl::StatusOr<std::unique_ptr<Job>> Job::Resume(const Records& records, absl::Time now) {
  if (records.empty()) return nullptr;
  record::Job record;
  MUSTER_RETURN_IF_ERROR(records.Read(kJobKind, record));
  MUSTER_ASSIGN_OR_RETURN(Layout layout, FromProto(record.layout()));
  std::unique_ptr<Job> job(new Job(record, std::move(layout)));
  job->saved_record_ = std::move(record);
  MUSTER_RETURN_IF_ERROR(job->roster_.Load(records, now));
  MUSTER_RETURN_IF_ERROR(job->profiling_.Load(records, job->roster_));
  MUSTER_RETURN_IF_ERROR(job->timings_.Load(records));
  MUSTER_RETURN_IF_ERROR(job->steps_.Load(records));
  job->rendezvous_.Load(records);
  return job;
}

absl::Status Job::OnHello(const v1::Hello& hello, absl::Time now) {
  if (hello.protocol() != v1::PROTOCOL_1) {
    return absl::FailedPreconditionError(StrCat("the agent speaks protocol ", hello.protocol(),
                                                " and the daemon protocol ", v1::PROTOCOL_1));
  }
  if (!hello.job_id().empty() && hello.job_id() != lifecycle_.record().id()) {
    // A daemon that has merely lost its folder must not take the training down.
    return hello.job_id() == lifecycle_.record().predecessor_id()
               ? absl::AbortedError("this agent's job was set aside for a new one")
               : absl::FailedPreconditionError("the daemon in this folder has another job");
  }
  const AgentId agent = {hello.agent_id()};
  if (lifecycle_.is_ending() && roster_.Find(agent) == nullptr) {
    return absl::UnavailableError("the job in this folder has ended");
  }
  MUSTER_ASSIGN_OR_RETURN(const Roster::Admission admission, roster_.Admit(hello, now));
  const Host& host = *roster_.Find(agent);
  if (admission == Roster::Admission::kReplaced) lifecycle_.RestartForNewAgent(host);
  if (admission == Roster::Admission::kJoined) {
    effects_.news.push_back(StrCat("host ", host.name(), " joined with ",
                                   Plural(host.num_workers(), "worker"), " (", roster_.num_joined(),
                                   " of ", roster_.layout().world(), ")"));
    if (roster_.complete()) {
      std::ranges::copy(roster_.warnings(), std::back_inserter(effects_.warnings));
    }
  }
  needs_directive_.insert(agent);
  urgent_ = true;
  return absl::OkStatus();
}

absl::Status Job::OnReport(const AgentId& agent, const v1::Report& report, absl::Time now) {
  MUSTER_ASSIGN_OR_RETURN(const bool current, IsCurrent(agent, report.generation()));
  if (!current) return absl::OkStatus();
  const Host& host = *roster_.Find(agent);
  MUSTER_RETURN_IF_ERROR(CheckReport(report, host, roster_.complete()));

  const bool eventful = IsEventful(host.report(), report);
  if (roster_.Record(agent, report, now)) {
    for (const std::string& name : report.batch().names()) profiling_.AddName(name);
    for (const v1::StepSummary& step : report.batch().steps()) {
      steps_.Add(report.generation(), step);
    }
    timings_.Add(report.batch());
  }
  if (report.has_batch()) MessageTo(agent).set_stored_batch(host.saved.last_batch());
  if (eventful) NoticeFailure(host, now);
  urgent_ |= eventful;
  return absl::OkStatus();
}

absl::Status Job::OnStoreRequest(const AgentId& agent, const v1::StoreRequest& request) {
  MUSTER_ASSIGN_OR_RETURN(const bool current, IsCurrent(agent, request.generation()));
  if (!current) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(auto answers, rendezvous_.Handle(agent, request));
  for (auto& [waiter, reply] : answers) *MessageTo(waiter).mutable_store_reply() = std::move(reply);
  urgent_ |= !answers.empty();
  return absl::OkStatus();
}

void Job::OnDisconnect(const AgentId& agent) {
  const Host* host = roster_.Find(agent);
  if (host == nullptr) return;
  if (!lifecycle_.has_ended() && !host->report().idle()) {
    effects_.warnings.push_back(StrCat("lost the connection to host ", host->name()));
  }
  roster_.Disconnect(agent);
}

absl::StatusOr<v1::SetProfilingResponse> Job::SetProfiling(const v1::Selection& selection,
                                                           absl::Time now) {
  MUSTER_RETURN_IF_ERROR(CheckNotEnded());
  MUSTER_ASSIGN_OR_RETURN(auto response, profiling_.Set(selection, roster_, now));
  all_need_directives_ = true;
  return response;
}

absl::Status Job::ResetTimings() {
  MUSTER_RETURN_IF_ERROR(CheckNotEnded());
  timings_.Clear();
  return absl::OkStatus();
}

Job::Effects Job::Advance(absl::Time now) {
  NoteLifecycle();  // Twice, since a failure and its restart may fall within one call.
  if (lifecycle_.Advance(roster_, now)) {
    roster_.ForgetWorkers();
    rendezvous_.Clear();
    profiling_.BeginGeneration();
  }
  NoteLifecycle();

  Changes& changes = effects_.changes;
  roster_.Save(changes);
  rendezvous_.Save(changes);
  profiling_.Save(changes);
  timings_.Save(changes);
  steps_.Save(changes);

  if (std::exchange(all_need_directives_, false)) {
    for (const Host* host : roster_.hosts()) needs_directive_.insert(host->agent());
  }
  for (const AgentId& agent : std::exchange(needs_directive_, {})) {
    if (const Host* host = roster_.Find(agent); host != nullptr && host->connected) {
      *MessageTo(agent).mutable_directive() = DirectiveFor(*host);
    }
  }
  urgent_ = false;
  return std::exchange(effects_, {});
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
  const bool is_truer_cause = !lifecycle_.current_failure().empty() && blamed.has_rank() &&
                              roster_.HostOf(blamed.rank())->worker(blamed.rank()).lost_peer() &&
                              !dead->lost_peer();
  if (lifecycle_.record().order() != v1::ORDER_RUN && !is_truer_cause) return;

  v1::Failure failure;
  failure.set_rank(host.first_rank() + static_cast<int>(dead - workers.begin()));
  failure.set_host(host.name());
  std::string message = DescribeDeath(roster_.layout(), failure.rank(), host.name(), *dead);
  // A host that goes down reports nothing, and the first to complain is one of its peers.
  for (const Host* other : roster_.hosts()) {
    const bool unreachable =
        roster_.StateOf(other->first_rank(), now) == v1::RANK_STATE_UNREACHABLE;
    if (!unreachable || (dead->attached() && !dead->lost_peer())) continue;
    message += StrCat(", while host ", other->name(), " was unreachable");
    break;
  }
  failure.set_message(message);
  if (is_truer_cause) {
    effects_.warnings.push_back("the cause was earlier: " + message);
    lifecycle_.Reblame(std::move(failure));
  } else {
    lifecycle_.Fail(std::move(failure), /*may_restart=*/!host.report().leaving());
  }
}

void Job::NoteLifecycle() {
  const record::Job& record = lifecycle_.record();
  if (record.SerializeAsString() == saved_record_.SerializeAsString()) return;
  Announce(saved_record_);
  all_need_directives_ |= record.order() != saved_record_.order();
  effects_.changes.Put(kJobKind, "", saved_record_ = record);
}

void Job::Announce(const record::Job& before) {
  const record::Job& record = lifecycle_.record();
  if (record.state() == before.state() && record.order() == before.order()) return;
  if (record.order() == v1::ORDER_HALT && !record.stop_requested()) {
    const bool failed = record.state() == v1::JOB_STATE_FAILED;
    effects_.warnings.push_back(
        StrCat(failed ? "the job has failed: " : "restarting: ", record.failure().message()));
  } else if (record.order() == v1::ORDER_HALT) {
    effects_.news.emplace_back("stopping, on request");
  } else if (record.state() == v1::JOB_STATE_RUNNING) {
    effects_.news.push_back(StrCat("generation ", record.generation(), " is running"));
  } else if (record.state() == v1::JOB_STATE_FINISHED) {
    effects_.news.emplace_back("the job has finished");
  }
}

v1::Directive Job::DirectiveFor(const Host& host) const {
  const record::Job& record = lifecycle_.record();
  v1::Directive directive;
  directive.set_job_id(record.id());
  directive.set_generation(record.generation());
  directive.set_order(record.order());
  directive.set_failure(lifecycle_.current_failure());
  *directive.mutable_report_interval() = ToProto(roster_.report_interval());
  if (!roster_.complete()) return directive;

  v1::Assignment& assignment = *directive.mutable_assignment();
  *assignment.mutable_layout() = record.layout();
  assignment.set_first_rank(host.first_rank());
  assignment.set_host_index(host.index);
  assignment.set_num_hosts(roster_.num_hosts());
  const v1::HostInfo& master = roster_.HostOf(0)->saved.info();
  assignment.set_master_address(master.address());
  assignment.set_master_port(master.free_port());
  assignment.set_max_restarts(record.max_restarts());
  *directive.mutable_selection() = profiling_.scheduled();
  for (int local_rank = 0; local_rank < host.num_workers(); ++local_rank) {
    directive.add_selected(profiling_.Selects(roster_, host.first_rank() + local_rank));
  }
  return directive;
}

v1::DaemonMessage& Job::MessageTo(const AgentId& agent) {
  return effects_.messages.emplace_back(agent, v1::DaemonMessage()).second;
}

}  // namespace muster::server
