#include "server/rpc/access.h"

#include <grpcpp/security/auth_metadata_processor.h>

#include "common/text.h"
#include "control/channel.h"
#include "control/credentials.h"

namespace muster::server {
namespace {

bool Allows(Role role, std::string_view method) {
  constexpr std::string_view kQuestions[] = {
      "GetStatus",     "ListRanks",  "GetRank",      "GetTopology",   "GetProfiling", "GetTimings",
      "ListSteps",     "ListEvents", "GetDiagnosis", "RequestStacks", "GetStacks",    "SampleSteps",
      "GetStragglers", "GetExperts", "ListRecords",  "ListFacts"};
  constexpr std::string_view kJobService = "/muster.v1.JobService/";
  if (role == Role::kOperator || method.starts_with("/grpc.health.v1.Health/")) return true;
  const std::string_view asked =
      method.starts_with(kJobService) ? method.substr(kJobService.size()) : "";
  // `muster exec` asks whether the daemon is there.
  if (role == Role::kAgent) {
    return method == "/muster.v1.AgentService/Attach" || asked == "GetStatus";
  }
  return method.starts_with("/grpc.reflection.") || std::ranges::count(kQuestions, asked) > 0;
}

class AccessCheck final : public grpc::AuthMetadataProcessor {
 public:
  explicit AccessCheck(const std::string& operator_token) : tokens_(operator_token) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const auto value = [&](const char* key) {
      const auto found = metadata.find(key);
      return found != metadata.end() ? std::string_view(found->second.data(), found->second.size())
                                     : "";
    };
    const std::string_view given = value(kAuthorizationKey);
    if (given.empty()) {
      return {grpc::UNAUTHENTICATED,
              "no token: send 'authorization: Bearer TOKEN', with the one in connect.json"};
    }
    const std::optional<Role> role = tokens_.RoleOf(given);
    if (!role) {
      return {grpc::UNAUTHENTICATED, "wrong token: it is not the one in this job's connect.json"};
    }
    if (Allows(*role, value(":path"))) return grpc::Status::OK;
    return {grpc::PERMISSION_DENIED,
            StrCat("the ", NameOf(*role),
                   "'s token does not allow this; the operator's is in connect.json")};
  }

 private:
  TokenCheck tokens_;
};

}  // namespace

std::shared_ptr<grpc::AuthMetadataProcessor> NewAccessCheck(const std::string& operator_token) {
  return std::make_shared<AccessCheck>(operator_token);
}

}  // namespace muster::server
