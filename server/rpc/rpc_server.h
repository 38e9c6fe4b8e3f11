#pragma once

#include <memory>
#include <optional>

#include "control/network.h"
#include "server/certificate.h"
#include "server/coordinator.h"

namespace muster::server {

// Whether an address can be served without TLS. gRPC's local credentials take only these two.
inline bool IsPlainLoopback(std::string_view address) {
  return address == "127.0.0.1" || address == "::1";
}

// Serves muster.v1, health and reflection, all behind one token, until it is destroyed.
class RpcServer {
 public:
  // `where` is numeric. With no identity it must be plain loopback.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Coordinator& coordinator,
                                                          const Endpoint& where,
                                                          const std::string& token,
                                                          const std::optional<Identity>& identity);
  virtual ~RpcServer() = default;

  virtual int port() const = 0;
};

}  // namespace muster::server
