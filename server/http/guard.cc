#include "server/http/guard.h"

#include <absl/strings/match.h>

#include "common/text.h"

namespace muster::server {
namespace {

// A browser sets both headers, and no script can. A proxy may have changed the scheme.
bool IsFromAnotherSite(const HttpRequest& request) {
  const std::string site = request.Header("sec-fetch-site");
  if (!site.empty()) return site != "same-origin" && site != "none";
  const std::string origin = request.Header("origin");
  const std::string host = request.Header("host");
  return !origin.empty() && origin != "http://" + host && origin != "https://" + host;
}

}  // namespace

absl::Status Guard::CheckHost(const HttpRequest& request) const {
  if (uses_tls_) return absl::OkStatus();
  const absl::StatusOr<Endpoint> named = Endpoint::Parse(ToLower(request.Header("host")));
  if (named.ok() && (named->host == "localhost" || IsNumeric(named->host))) return absl::OkStatus();
  return absl::PermissionDeniedError("without TLS, use localhost or a numeric address as the host");
}

absl::StatusOr<Role> Guard::Admit(const HttpRequest& request) const {
  if (IsFromAnotherSite(request)) return absl::PermissionDeniedError("another site may not ask");
  const std::string header = request.Header("authorization");
  if (!absl::StartsWithIgnoreCase(header, "Bearer ")) {
    return absl::UnauthenticatedError(
        "no token: send 'Authorization: Bearer TOKEN', with the one in viewer.token");
  }
  const std::optional<Role> role = tokens_.RoleOf(header);
  if (!role) return absl::UnauthenticatedError("wrong token: it is not one of this job's");
  if (*role != Role::kAgent) return *role;
  return absl::PermissionDeniedError("the agent's token does not allow this; use viewer.token");
}

}  // namespace muster::server
