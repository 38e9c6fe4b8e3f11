#pragma once

#include <string>

#include <absl/status/status.h>

#include "control/options.h"

namespace muster::cli {

struct CredentialsRequest {
  std::string address;
  std::string folder;
  TlsFiles tls;
  bool json = false;
};

// `muster credentials`. It replaces none that are there, since a job may be using them.
absl::Status MakeCredentials(const CredentialsRequest& request);

}  // namespace muster::cli
