#pragma once

#include <string>

#include <absl/status/statusor.h>

namespace muster::server {

// Both in PEM.
struct Identity {
  std::string certificate;
  std::string private_key;
};

// A new key, and a certificate for it that signs itself. It is valid for `host`, so that any gRPC
// client can check it, and for the name by which Muster's own clients do.
absl::StatusOr<Identity> MakeIdentity(const std::string& host);

}  // namespace muster::server
