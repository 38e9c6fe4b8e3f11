// The C++ client for muster.v1.JobService.
#pragma once

#include <memory>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "control/job_folder.h"
#include "muster/v1/job.pb.h"

namespace muster::client {

// Talks to the daemon that a job's folder names. If that is gone and the folder holds its record, a
// read-only musterd is started to answer from that, and lives as long as this does. Streamed
// answers come back merged. For one thread at a time.
class Client {
 public:
  // `timeout` limits each call, and each wait.
  Client(JobFolder folder, absl::Duration timeout);
  ~Client();

  // job.proto has the contracts of these.
  absl::StatusOr<v1::GetStatusResponse> GetStatus();
  absl::StatusOr<v1::ListRanksResponse> ListRanks(const v1::ListRanksRequest& request);
  absl::StatusOr<v1::GetRankResponse> GetRank(const v1::GetRankRequest& request);
  absl::StatusOr<v1::GetTopologyResponse> GetTopology(const v1::GetTopologyRequest& request);
  absl::StatusOr<v1::SetProfilingResponse> SetProfiling(const v1::SetProfilingRequest& request);
  absl::StatusOr<v1::GetProfilingResponse> GetProfiling(const v1::GetProfilingRequest& request);
  absl::StatusOr<v1::GetTimingsResponse> GetTimings(const v1::GetTimingsRequest& request);
  absl::StatusOr<v1::ResetTimingsResponse> ResetTimings();
  absl::StatusOr<v1::ListStepsResponse> ListSteps(const v1::ListStepsRequest& request);
  absl::StatusOr<v1::ListEventsResponse> ListEvents(const v1::ListEventsRequest& request);
  absl::StatusOr<v1::GetExpertsResponse> GetExperts(const v1::GetExpertsRequest& request);
  absl::StatusOr<v1::ListRecordsResponse> ListRecords(const v1::ListRecordsRequest& request);
  absl::StatusOr<v1::GetDiagnosisResponse> GetDiagnosis();
  absl::StatusOr<v1::GetStragglersResponse> GetStragglers(const v1::GetStragglersRequest& request);
  absl::StatusOr<v1::ListFactsResponse> ListFacts();
  absl::StatusOr<v1::GetStacksResponse> GetSavedStacks(const std::string& where);
  // Also waits a moment for the daemon to let go of the folder, so that a new job can start there.
  absl::StatusOr<v1::StopResponse> Stop();

  // Has a sample taken if the job is running and needs one, and waits for it.
  absl::StatusOr<v1::GetStragglersResponse> FindStragglers();

  // These three return the latest state when time runs out. The caller can tell from that.

  // Waits for a daemon, and then until its job is running or has ended.
  absl::StatusOr<v1::GetStatusResponse> WaitUntilRunning();
  // Waits until every rank has applied the current selection, or has exited.
  absl::StatusOr<v1::GetProfilingResponse> WaitUntilApplied();
  // Asks ranks for their stacks, and waits for all that can answer.
  absl::StatusOr<v1::GetStacksResponse> TakeStacks(const std::string& where,
                                                   absl::Duration patience);

 private:
  class Connection;

  absl::Status Connect();
  template <typename Method, typename Request>
  auto Call(Method method, const Request& request);
  // Names the job first, since a call that is repeated may find the daemon of a new one.
  template <typename Response, typename Method, typename Request>
  absl::StatusOr<Response> Change(Method method, Request request);

  JobFolder folder_;
  absl::Duration timeout_;
  std::unique_ptr<Connection> connection_;
};

bool HasEnded(v1::JobState state);
// False too for a job that was running when last seen, and of which no rank has been heard since.
bool IsRunning(const v1::GetStatusResponse& status);

}  // namespace muster::client
