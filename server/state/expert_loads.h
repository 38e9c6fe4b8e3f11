#pragma once

#include "muster/v1/job.pb.h"
#include "server/state/roster.h"

namespace muster::server {

// How many rows each expert of each layer has been given.
class ExpertLoads {
 public:
  absl::Status Load(const Records& records);
  void Save(Changes& changes);

  void Add(const v1::Batch& batch, const Roster& roster);
  void Clear();

  absl::StatusOr<v1::GetExpertsResponse> Describe(const v1::GetExpertsRequest& request,
                                                  const Roster& roster) const;
};

}  // namespace muster::server
