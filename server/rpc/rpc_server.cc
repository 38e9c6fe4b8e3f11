#include "server/rpc/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/auth_metadata_processor.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "control/channel.h"
#include "server/rpc/access.h"
#include "server/rpc/services.h"

namespace muster::server {
namespace {

std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const std::optional<Identity>& identity) {
  // Plain on the wire. Unlike insecure credentials, these can take a metadata processor.
  if (!identity) return grpc::experimental::LocalServerCredentials(LOCAL_TCP);
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({identity->private_key, identity->certificate});
  return grpc::SslServerCredentials(options);
}

class GrpcServer final : public RpcServer {
 public:
  explicit GrpcServer(Coordinator& coordinator)
      : coordinator_(coordinator),
        agent_service_(NewAgentService(coordinator)),
        job_service_(NewJobService(coordinator)) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    coordinator_.Close(absl::UnavailableError("musterd is shutting down"));
    server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(500));
  }

  bool Listen(const Endpoint& where, std::shared_ptr<grpc::ServerCredentials> credentials) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(where.ToString(), std::move(credentials), &port_);
    builder.RegisterService(agent_service_.get());
    builder.RegisterService(job_service_.get());
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Two jobs must never share a port.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);  // No too_many_pings, ever.
    server_ = builder.BuildAndStart();
    return server_ != nullptr;
  }

  int port() const override { return port_; }

 private:
  Coordinator& coordinator_;
  std::unique_ptr<grpc::Service> agent_service_;
  std::unique_ptr<grpc::Service> job_service_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    Coordinator& coordinator, const Endpoint& where, const std::string& token,
    const std::optional<Identity>& identity) {
  MUSTER_RETURN_IF_ERROR(ProbePort(where).status());  // gRPC would not say why it cannot bind.
  std::shared_ptr<grpc::ServerCredentials> credentials = CredentialsFor(identity);
  credentials->SetAuthMetadataProcessor(NewAccessCheck(token));
  auto server = std::make_unique<GrpcServer>(coordinator);
  if (!server->Listen(where, std::move(credentials))) {
    return absl::UnavailableError(
        StrCat("gRPC cannot serve on ", where.ToString(), "; GRPC_VERBOSITY=error shows why"));
  }
  return server;
}

}  // namespace muster::server
