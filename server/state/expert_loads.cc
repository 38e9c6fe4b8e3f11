#include "server/state/expert_loads.h"

namespace muster::server {

absl::Status ExpertLoads::Load(const Records&) { return absl::OkStatus(); }
void ExpertLoads::Save(Changes&) {}
void ExpertLoads::Add(const v1::Batch&, const Roster&) {}
void ExpertLoads::Clear() {}
absl::StatusOr<v1::GetExpertsResponse> ExpertLoads::Describe(const v1::GetExpertsRequest&,
                                                             const Roster&) const {
  return v1::GetExpertsResponse();
}

}  // namespace muster::server
