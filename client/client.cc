#include "client/client.h"

#include <absl/time/clock.h>

#include <muster/status.h>

#include "client/local_daemon.h"
#include "common/text.h"
#include "control/channel.h"
#include "control/network.h"
#include "control/random_id.h"
#include "muster/v1/job.grpc.pb.h"

namespace muster::client {
namespace {

using Stub = v1::JobService::Stub;

constexpr size_t kCallIdBytes = 8;
constexpr absl::Duration kPollInterval = absl::Milliseconds(20);
// How long a daemon may be expected to take to start answering, or to exit.
constexpr absl::Duration kChangeover = absl::Seconds(2);

v1::GetStatusRequest BriefStatus() {
  v1::GetStatusRequest request;
  request.set_brief(true);
  return request;
}

// A large job's answers take longer, and waiting for it must not be what keeps its daemon busy.
void PauseAfterAsking(absl::Time asked, absl::Duration least) {
  absl::SleepFor(std::clamp(absl::Now() - asked, least, 10 * kPollInterval));
}

}  // namespace

bool HasEnded(v1::JobState state) {
  return state == v1::JOB_STATE_FINISHED || state == v1::JOB_STATE_FAILED;
}

bool IsRunning(const v1::GetStatusResponse& status) {
  return status.state() == v1::JOB_STATE_RUNNING && status.missing_size() < status.layout().world();
}

class Client::Connection {
 public:
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const absl::StatusOr<ConnectInfo>& info,
                                                          std::optional<Process> reader = {}) {
    if (!info.ok()) return info.status();
    MUSTER_ASSIGN_OR_RETURN(const auto channel, OpenChannel(*info));
    return std::make_unique<Connection>(*info, channel, std::move(reader));
  }

  Connection(ConnectInfo info, const std::shared_ptr<grpc::Channel>& channel,
             std::optional<Process> reader)
      : info_(std::move(info)), stub_(channel), reader_(std::move(reader)) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, absl::Duration timeout,
                                const std::string& call_id) {
    Response response;
    const grpc::Status status =
        (stub_.*method)(NewContext(timeout, call_id).get(), request, &response);
    if (!status.ok()) return ExplainCall(status, info_);
    return response;
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(std::unique_ptr<grpc::ClientReader<Response>> (Stub::*method)(
                                    grpc::ClientContext*, const Request&),
                                const Request& request, absl::Duration timeout,
                                const std::string& call_id) {
    const auto context = NewContext(timeout, call_id);
    const auto pieces = (stub_.*method)(context.get(), request);
    Response whole;
    for (Response piece; pieces->Read(&piece);) whole.MergeFrom(piece);
    if (const grpc::Status status = pieces->Finish(); !status.ok()) {
      return ExplainCall(status, info_);
    }
    return whole;
  }

 private:
  std::unique_ptr<grpc::ClientContext> NewContext(absl::Duration timeout,
                                                  const std::string& call_id) const {
    auto context = std::make_unique<grpc::ClientContext>();
    context->AddMetadata(kAuthorizationKey, AuthorizationFor(info_.token));
    context->AddMetadata(kUserKey, user_);
    context->AddMetadata(kCallKey, call_id);
    context->set_deadline(absl::ToChronoTime(absl::Now() + std::max(timeout, kChangeover)));
    return context;
  }

  const std::string user_ = UserAtHost();
  ConnectInfo info_;
  Stub stub_;
  std::optional<Process> reader_;  // The read-only daemon, if that is who answers.
};

Client::Client(JobFolder folder, absl::Duration timeout)
    : folder_(std::move(folder)), timeout_(timeout) {}

Client::~Client() = default;

absl::Status Client::Connect() {
  absl::StatusOr<std::unique_ptr<Connection>> connection =
      Connection::Open(folder_.ReadConnectInfo());
  // Not every file system shows one host another's locks, so the daemon is asked all the same.
  if (folder_.has_database() && !folder_.IsLocked() &&
      !(connection.ok() &&
        (*connection)->Call(&Stub::GetStatus, BriefStatus(), kChangeover, "").ok())) {
    MUSTER_ASSIGN_OR_RETURN(LocalDaemon reader, LocalDaemon::Start(folder_, {"--read-only"},
                                                                   LocalDaemon::Errors::kInStatus));
    connection = Connection::Open(reader.connect_info, std::move(reader.process));
  }
  if (absl::IsNotFound(connection.status())) {
    return absl::UnavailableError(
        StrCat("no daemon and no job in ", folder_.path().string(),
               ": start one with musterd or `muster run`, or pass --job"));
  }
  MUSTER_ASSIGN_OR_RETURN(connection_, std::move(connection));
  return absl::OkStatus();
}

template <typename Method, typename Request>
auto Client::Call(Method method, const Request& request) {
  const std::string call_id = RandomId(kCallIdBytes);
  const auto attempt = [&]() -> decltype(connection_->Call(method, request, timeout_, call_id)) {
    if (connection_ == nullptr) MUSTER_RETURN_IF_ERROR(Connect());
    return connection_->Call(method, request, timeout_, call_id);
  };
  // In the folder itself, silence may mean no more than that a daemon is coming or going.
  for (const absl::Time deadline = absl::Now() + kChangeover;; absl::SleepFor(kPollInterval)) {
    auto response = attempt();
    // One that is shutting down cancels the calls that it has.
    const absl::Status& status = response.status();
    if (!absl::IsUnavailable(status) && !absl::IsCancelled(status)) return response;
    connection_.reset();
    if (absl::Now() >= deadline || !(folder_.has_database() || folder_.IsLocked())) return response;
  }
}

template <typename Response, typename Method, typename Request>
absl::StatusOr<Response> Client::Change(Method method, Request request) {
  if (request.job_id().empty()) {
    MUSTER_ASSIGN_OR_RETURN(const auto status, Call(&Stub::GetStatus, BriefStatus()));
    request.set_job_id(status.job_id());
  }
  return Call(method, request);
}

absl::StatusOr<v1::GetStatusResponse> Client::GetStatus() {
  return Call(&Stub::GetStatus, v1::GetStatusRequest());
}

absl::StatusOr<v1::ListRanksResponse> Client::ListRanks(const v1::ListRanksRequest& request) {
  return Call(&Stub::ListRanks, request);
}

absl::StatusOr<v1::GetRankResponse> Client::GetRank(const v1::GetRankRequest& request) {
  return Call(&Stub::GetRank, request);
}

absl::StatusOr<v1::GetTopologyResponse> Client::GetTopology(const v1::GetTopologyRequest& request) {
  return Call(&Stub::GetTopology, request);
}

absl::StatusOr<v1::SetProfilingResponse> Client::SetProfiling(
    const v1::SetProfilingRequest& request) {
  return Change<v1::SetProfilingResponse>(&Stub::SetProfiling, request);
}

absl::StatusOr<v1::GetProfilingResponse> Client::GetProfiling(
    const v1::GetProfilingRequest& request) {
  return Call(&Stub::GetProfiling, request);
}

absl::StatusOr<v1::GetTimingsResponse> Client::GetTimings(const v1::GetTimingsRequest& request) {
  return Call(&Stub::GetTimings, request);
}

absl::StatusOr<v1::ResetTimingsResponse> Client::ResetTimings() {
  return Change<v1::ResetTimingsResponse>(&Stub::ResetTimings, v1::ResetTimingsRequest());
}

absl::StatusOr<v1::ListStepsResponse> Client::ListSteps(const v1::ListStepsRequest& request) {
  return Call(&Stub::ListSteps, request);
}

absl::StatusOr<v1::ListEventsResponse> Client::ListEvents(const v1::ListEventsRequest& request) {
  return Call(&Stub::ListEvents, request);
}

absl::StatusOr<v1::StopResponse> Client::Stop() {
  MUSTER_ASSIGN_OR_RETURN(v1::StopResponse response,
                          Change<v1::StopResponse>(&Stub::Stop, v1::StopRequest()));
  const absl::Time deadline = absl::Now() + 2 * kChangeover;
  while (folder_.IsLocked() && absl::Now() < deadline) absl::SleepFor(kPollInterval);
  return response;
}

absl::StatusOr<v1::GetStatusResponse> Client::WaitUntilRunning() {
  const absl::Time start = absl::Now();
  while (true) {
    const absl::Time asked = absl::Now();
    absl::StatusOr<v1::GetStatusResponse> status = Call(&Stub::GetStatus, BriefStatus());
    const absl::Duration waited = absl::Now() - start;
    if (status.ok() && (status->state() != v1::JOB_STATE_WAITING || waited >= timeout_)) {
      status = GetStatus();
    }
    if (waited >= timeout_) return status;
    const bool live = status.ok() && !status->read_only();
    if (live && (IsRunning(*status) || HasEnded(status->state()))) return status;
    if (!live) {
      // The folder may still show the job before, while the new one's daemon is starting.
      const bool answered =
          status.ok() ? HasEnded(status->state()) : !absl::IsUnavailable(status.status());
      if (answered && waited >= kChangeover) return status;
      connection_.reset();
    }
    PauseAfterAsking(asked, status.ok() && !live ? 10 * kPollInterval : kPollInterval);
  }
}

absl::StatusOr<v1::GetProfilingResponse> Client::WaitUntilApplied() {
  v1::GetProfilingRequest brief;
  brief.set_brief(true);
  for (const absl::Time deadline = absl::Now() + timeout_; absl::Now() < deadline;) {
    const absl::Time asked = absl::Now();
    MUSTER_ASSIGN_OR_RETURN(const v1::GetProfilingResponse state, GetProfiling(brief));
    if (state.settled()) break;
    PauseAfterAsking(asked, kPollInterval / 4);
  }
  return GetProfiling({});
}

absl::StatusOr<v1::GetExpertsResponse> Client::GetExperts(const v1::GetExpertsRequest& request) {
  return Call(&Stub::GetExperts, request);
}

absl::StatusOr<v1::ListRecordsResponse> Client::ListRecords(const v1::ListRecordsRequest& request) {
  return Call(&Stub::ListRecords, request);
}

absl::StatusOr<v1::GetDiagnosisResponse> Client::GetDiagnosis() {
  for (const absl::Time deadline = absl::Now() + kChangeover;; absl::SleepFor(5 * kPollInterval)) {
    auto answer = Call(&Stub::GetDiagnosis, v1::GetDiagnosisRequest());
    if (!answer.ok() || !answer->diagnosis().is_provisional() || absl::Now() >= deadline) {
      return answer;
    }
  }
}

absl::StatusOr<v1::GetStragglersResponse> Client::GetStragglers(
    const v1::GetStragglersRequest& request) {
  return Call(&Stub::GetStragglers, request);
}

absl::StatusOr<v1::ListFactsResponse> Client::ListFacts() {
  return Call(&Stub::ListFacts, v1::ListFactsRequest());
}

absl::StatusOr<v1::GetStacksResponse> Client::GetSavedStacks(const std::string& where) {
  v1::GetStacksRequest request;
  request.set_where(where);
  return Call(&Stub::GetStacks, request);
}

absl::StatusOr<v1::GetStacksResponse> Client::TakeStacks(const std::string& where,
                                                         absl::Duration patience) {
  v1::RequestStacksRequest asking;
  asking.set_where(where);
  MUSTER_ASSIGN_OR_RETURN(const auto receipt, Call(&Stub::RequestStacks, asking));
  v1::GetStacksRequest request;
  request.set_where(where);
  request.set_request(receipt.request());
  for (const absl::Time deadline = absl::Now() + patience;;) {
    const absl::Time asked = absl::Now();
    MUSTER_ASSIGN_OR_RETURN(v1::GetStacksResponse answer, Call(&Stub::GetStacks, request));
    if (answer.settled() || asked >= deadline) return answer;
    PauseAfterAsking(asked, kPollInterval);
  }
}

absl::StatusOr<v1::GetStragglersResponse> Client::FindStragglers() {
  // What cannot be sampled any more, or yet, is judged by what there is.
  const absl::Status sampling = Call(&Stub::SampleSteps, v1::SampleStepsRequest()).status();
  if (!sampling.ok() && !absl::IsFailedPrecondition(sampling)) return sampling;
  absl::Time next_check = absl::Now();
  for (const absl::Time deadline = absl::Now() + timeout_; absl::Now() < deadline;
       absl::SleepFor(kPollInterval)) {
    MUSTER_ASSIGN_OR_RETURN(auto answer, GetStragglers({}));
    if (!answer.is_sampling()) return answer;
    if (absl::Now() < next_check) continue;
    MUSTER_ASSIGN_OR_RETURN(const auto why, GetDiagnosis());
    if (why.diagnosis().verdict() >= v1::VERDICT_FROZEN) {
      return absl::FailedPreconditionError("the job is not advancing: " +
                                           why.diagnosis().message());
    }
    next_check = absl::Now() + kChangeover;
  }
  return absl::DeadlineExceededError(
      "the sampled steps are not over yet; ask again, or try `muster why` if there are none");
}

}  // namespace muster::client
