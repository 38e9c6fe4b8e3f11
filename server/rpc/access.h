#pragma once

#include <memory>
#include <string>

namespace grpc {
class AuthMetadataProcessor;
}

namespace muster::server {

// Lets through only a call whose token has a role that may make it. gRPC runs this before any
// handler of any service, so no RPC can forget the check, and a new one is the operator's alone.
std::shared_ptr<grpc::AuthMetadataProcessor> NewAccessCheck(const std::string& operator_token);

}  // namespace muster::server
