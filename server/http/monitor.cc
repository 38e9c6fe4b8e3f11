#include "server/http/monitor.h"

#include <iomanip>

#include "common/text.h"

namespace muster::server {
namespace {

constexpr char kUrlFile[] = "http.url";
constexpr char kTargetFile[] = "http-target.json";
constexpr char kAuthorityFile[] = "http.crt";

absl::StatusOr<Presence> PresenceAt(const std::string& address, const Presence& daemon) {
  MUSTER_ASSIGN_OR_RETURN(const Endpoint given, Endpoint::Parse(address));
  // A certificate is for a name, so the URL keeps the one that the user or the daemon has given.
  DaemonOptions options = {.listen = address};
  if (!IsNumeric(given.host)) {
    options.advertise = given.host;
  } else if (IsWildcard(given.host) && daemon.identity) {
    options.advertise = Endpoint{daemon.advertised.host}.ToString();
  }
  MUSTER_ASSIGN_OR_RETURN(Presence presence, Presence::Choose(options, {}));
  presence.token = daemon.token;
  if (presence.identity && daemon.identity) presence.identity = daemon.identity;
  return presence;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Monitor>> Monitor::Start(Coordinator& coordinator,
                                                        const std::string& address,
                                                        const Presence& daemon) {
  if (address.empty()) return nullptr;
  MUSTER_ASSIGN_OR_RETURN(const Presence presence, PresenceAt(address, daemon));
  auto monitor = std::make_unique<Monitor>(coordinator, presence);
  const auto answer = [site = &monitor->site_](const HttpRequest& request) {
    return site->Answer(request);
  };
  MUSTER_ASSIGN_OR_RETURN(monitor->server_,
                          HttpServer::Start(presence.listen, presence.identity, answer));
  return monitor;
}

void Monitor::Withdraw(const std::filesystem::path& folder) {
  for (const char* name : {kUrlFile, kTargetFile, kAuthorityFile, kViewerTokenFile}) {
    unlink((folder / name).c_str());
  }
}

Monitor::Monitor(Coordinator& coordinator, Presence presence)
    : presence_(std::move(presence)),
      site_(coordinator, Guard(presence_.token, presence_.identity.has_value())) {}

Monitor::~Monitor() {
  if (!published_in_.empty()) Withdraw(published_in_);
}

absl::Status Monitor::Publish(const std::filesystem::path& folder) {
  published_in_ = folder;
  MUSTER_RETURN_IF_ERROR(
      WritePrivateFile(folder / kViewerTokenFile, TokenOf(Role::kViewer, presence_.token) + "\n"));
  if (presence_.identity) {
    MUSTER_RETURN_IF_ERROR(
        WritePrivateFile(folder / kAuthorityFile, presence_.identity->authority));
  }
  MUSTER_RETURN_IF_ERROR(WritePrivateFile(
      folder / kTargetFile, StrCat(R"([{"targets": [)", std::quoted(address()),
                                   R"(], "labels": {"__scheme__": ")", scheme(), "\"}}]\n")));
  return WritePrivateFile(folder / kUrlFile, url() + "\n");
}

}  // namespace muster::server
