// The answers to JobService's questions, each in one piece. job.proto has their contracts.
#pragma once

#include "server/state/job.h"

namespace muster::server {

// Leaves read_only unset.
absl::StatusOr<v1::GetStatusResponse> GetStatus(const Job& job, const v1::GetStatusRequest& request,
                                                absl::Time now);
v1::StopResponse DescribeStop(const Job& job, absl::Time now);

absl::StatusOr<v1::ListRanksResponse> ListRanks(const Job& job, const v1::ListRanksRequest& request,
                                                absl::Time now);
absl::StatusOr<v1::GetRankResponse> GetRank(const Job& job, const v1::GetRankRequest& request,
                                            absl::Time now);
absl::StatusOr<v1::GetTopologyResponse> GetTopology(const Job& job,
                                                    const v1::GetTopologyRequest& request,
                                                    absl::Time now);
absl::StatusOr<v1::GetProfilingResponse> GetProfiling(const Job& job,
                                                      const v1::GetProfilingRequest& request,
                                                      absl::Time now);
absl::StatusOr<v1::GetTimingsResponse> GetTimings(const Job& job,
                                                  const v1::GetTimingsRequest& request,
                                                  absl::Time now);
absl::StatusOr<v1::ListStepsResponse> ListSteps(const Job& job, const v1::ListStepsRequest& request,
                                                absl::Time now);
absl::StatusOr<v1::ListEventsResponse> ListEvents(const Job& job,
                                                  const v1::ListEventsRequest& request,
                                                  absl::Time now);

}  // namespace muster::server
