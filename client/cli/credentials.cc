#include "client/cli/credentials.h"

#include <nlohmann/json.hpp>

#include "client/cli/answer.h"
#include "control/credentials.h"

namespace muster::cli {

absl::Status MakeCredentials(const CredentialsRequest& request) {
  MUSTER_ASSIGN_OR_RETURN(const Endpoint address, Endpoint::Parse(request.address));
  if (address.port == 0 || IsWildcard(address.host) || request.folder.empty()) {
    return absl::InvalidArgumentError(
        "credentials need a folder, and the HOST:PORT at which others will reach the daemon");
  }
  MUSTER_ASSIGN_OR_RETURN(const Identity identity, request.tls.certificate.empty()
                                                       ? MakeIdentity(address.host)
                                                       : ReadIdentity(request.tls, address.host));
  const JobFolder folder(request.folder);
  for (const std::filesystem::path& file :
       {folder.connect_file(), folder.key_file(), folder.certificate_file()}) {
    if (std::error_code ignored; std::filesystem::exists(file, ignored)) {
      return absl::AlreadyExistsError(file.string() + " exists; remove it, or name another folder");
    }
  }
  MUSTER_RETURN_IF_ERROR(folder.Make());
  MUSTER_RETURN_IF_ERROR(WriteCredentials(
      folder.path(),
      {address.ToString(), NewOperatorToken(), identity.authority, identity.server_name},
      identity));
  if (request.json) {
    const nlohmann::json answer = {{"address", address.ToString()},
                                   {"folder", Printable(folder.path().string())}};
    return Print(answer.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
  }
  return Print(StrCat("Pass --credentials ", Printable(folder.path().string()),
                      " to each program. The daemon needs all of it,\n"
                      "an agent only agent.json, and somebody who may only look, viewer.json.\n"));
}

}  // namespace muster::cli
