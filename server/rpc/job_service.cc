#include <absl/strings/str_replace.h>

#include "control/channel.h"
#include "muster/v1/job.grpc.pb.h"
#include "server/rpc/pieces.h"
#include "server/rpc/services.h"
#include "server/state/queries.h"

namespace muster::server {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;
template <typename Response>
using Streamed = grpc::ServerWriteReactor<Response>;
using Until = Coordinator::Until;

// Streams an answer in pieces, and deletes itself.
template <typename Response>
class PieceWriter final : public Streamed<Response> {
 public:
  explicit PieceWriter(absl::StatusOr<Response> answer) {
    if (!answer.ok()) {
      this->Finish(ToGrpc(answer.status()));
      return;
    }
    pieces_ = CutIntoPieces(*std::move(answer));
    this->StartWrite(&pieces_[next_++]);
  }

 private:
  void OnWriteDone(bool ok) override {
    if (ok && next_ < pieces_.size()) {
      this->StartWrite(&pieces_[next_++]);
    } else {
      this->Finish(ok ? grpc::Status::OK : grpc::Status::CANCELLED);
    }
  }
  void OnDone() override { delete this; }

  std::vector<Response> pieces_;
  size_t next_ = 0;
};

Unary* Finished(Context* context, const absl::Status& status) {
  Unary* reactor = context->DefaultReactor();
  reactor->Finish(ToGrpc(status));
  return reactor;
}

v1::Caller CallerOf(const Context& context) {
  constexpr size_t kMaxUserBytes = 128;
  v1::Caller caller;
  const auto& metadata = context.client_metadata();
  if (const auto user = metadata.find(kUserKey); user != metadata.end()) {
    caller.set_user(Printable({user->second.data(), std::min(user->second.size(), kMaxUserBytes)}));
  }
  const std::string peer = context.peer();  // Such as "ipv6:%5B::1%5D:7000".
  caller.set_address(Printable(
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}})));
  return caller;
}

class JobService final : public v1::JobService::CallbackService {
 public:
  explicit JobService(Coordinator& coordinator) : coordinator_(coordinator) {}

  Unary* GetStatus(Context* context, const v1::GetStatusRequest* /*request*/,
                   v1::GetStatusResponse* response) override {
    *response = coordinator_.Read(server::GetStatus);
    response->set_read_only(coordinator_.read_only());
    return Finished(context, absl::OkStatus());
  }

  Unary* GetRank(Context* context, const v1::GetRankRequest* request,
                 v1::GetRankResponse* response) override {
    absl::StatusOr<v1::GetRankResponse> answer = Ask(server::GetRank, *request);
    if (!answer.ok()) return Finished(context, answer.status());
    *response = *std::move(answer);
    return Finished(context, absl::OkStatus());
  }

  Streamed<v1::ListRanksResponse>* ListRanks(Context* /*context*/,
                                             const v1::ListRanksRequest* request) override {
    return new PieceWriter(Ask(server::ListRanks, *request));
  }

  Streamed<v1::GetTopologyResponse>* GetTopology(Context* /*context*/,
                                                 const v1::GetTopologyRequest* request) override {
    return new PieceWriter(Ask(server::GetTopology, *request));
  }

  Streamed<v1::GetProfilingResponse>* GetProfiling(
      Context* /*context*/, const v1::GetProfilingRequest* request) override {
    return new PieceWriter(Ask(server::GetProfiling, *request));
  }

  Streamed<v1::GetTimingsResponse>* GetTimings(Context* /*context*/,
                                               const v1::GetTimingsRequest* request) override {
    return new PieceWriter(Ask(server::GetTimings, *request));
  }

  Streamed<v1::ListStepsResponse>* ListSteps(Context* /*context*/,
                                             const v1::ListStepsRequest* request) override {
    return new PieceWriter(Ask(server::ListSteps, *request));
  }

  Streamed<v1::ListEventsResponse>* ListEvents(Context* /*context*/,
                                               const v1::ListEventsRequest* request) override {
    return new PieceWriter(Ask(server::ListEvents, *request));
  }

  Unary* SetProfiling(Context* context, const v1::SetProfilingRequest* request,
                      v1::SetProfilingResponse* response) override {
    return Change(context, [&](Job& job, absl::Time now) {
      MUSTER_ASSIGN_OR_RETURN(*response,
                              job.SetProfiling(request->selection(), now, CallerOf(*context)));
      return absl::OkStatus();
    });
  }

  Unary* ResetTimings(Context* context, const v1::ResetTimingsRequest* /*request*/,
                      v1::ResetTimingsResponse* /*response*/) override {
    return Change(context, [&](Job& job, absl::Time /*now*/) {
      return job.ResetTimings(CallerOf(*context));
    });
  }

  Unary* Stop(Context* context, const v1::StopRequest* /*request*/,
              v1::StopResponse* response) override {
    Unary* reactor = context->DefaultReactor();
    // Whichever way the call ends, it is a success if the job has.
    const auto reply = [this, response, reactor](const absl::Status& status) {
      const bool ended = coordinator_.Read([&](const Job& job, absl::Time now) {
        *response = DescribeStop(job, now);
        return job.lifecycle().has_ended();
      });
      reactor->Finish(ended ? grpc::Status::OK : ToGrpc(status));
    };
    const auto stop = [&](Job& job, absl::Time /*now*/) {
      job.Stop(CallerOf(*context));
      return absl::OkStatus();
    };
    coordinator_.Write(stop, Until::kJobEnded, reply);
    return reactor;
  }

 private:
  template <typename Request, typename Response>
  Response Ask(Response (*query)(const Job&, const Request&, absl::Time), const Request& request) {
    return coordinator_.Read(
        [&](const Job& job, absl::Time now) { return query(job, request, now); });
  }

  Unary* Change(Context* context, const std::function<absl::Status(Job&, absl::Time)>& change) {
    Unary* reactor = context->DefaultReactor();
    coordinator_.Write(change, Until::kStored,
                       [reactor](const absl::Status& status) { reactor->Finish(ToGrpc(status)); });
    return reactor;
  }

  Coordinator& coordinator_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewJobService(Coordinator& coordinator) {
  return std::make_unique<JobService>(coordinator);
}

}  // namespace muster::server
