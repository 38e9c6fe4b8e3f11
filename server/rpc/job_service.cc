#include <absl/strings/str_replace.h>

#include "control/channel.h"
#include "muster/v1/job.grpc.pb.h"
#include "server/rpc/pieces.h"
#include "server/rpc/rate_limit.h"
#include "server/rpc/services.h"
#include "server/rpc/unread_answers.h"
#include "server/state/queries.h"

namespace muster::server {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;
template <typename Response>
using Streamed = grpc::ServerWriteReactor<Response>;
using Until = Coordinator::Until;

// A caller may ask 1,000 questions a second, or keep the daemon busy for half of the time, and make
// 10 changes a second.
constexpr absl::Duration kLeastCostOfQuestion = absl::Milliseconds(1);
constexpr absl::Duration kCostOfChange = absl::Milliseconds(100);
constexpr absl::Duration kCallBurst = absl::Seconds(10);

// Streams an answer in pieces, and deletes itself.
template <typename Response>
class PieceWriter final : public Streamed<Response> {
 public:
  PieceWriter(Context* call, absl::StatusOr<Response> answer, UnreadAnswers& unread)
      : unread_(unread), ticket_(unread.Add(call, answer.ok() ? answer->ByteSizeLong() : 0)) {
    if (!answer.ok()) {
      this->Finish(ToGrpc(answer.status()));
      return;
    }
    pieces_ = CutIntoPieces(*std::move(answer));
    this->StartWrite(&pieces_[next_++]);
  }

 private:
  void OnWriteDone(bool ok) override {
    pieces_[next_ - 1] = {};
    if (ok && next_ < pieces_.size()) {
      this->StartWrite(&pieces_[next_++]);
    } else {
      this->Finish(ok ? grpc::Status::OK : grpc::Status::CANCELLED);
    }
  }
  void OnDone() override {
    unread_.Remove(ticket_);
    delete this;
  }

  UnreadAnswers& unread_;
  const UnreadAnswers::Ticket ticket_;
  std::vector<Response> pieces_;
  size_t next_ = 0;
};

template <typename Response>
Unary* Reply(Context* context, absl::StatusOr<Response> answer, Response& response) {
  Unary* reactor = context->DefaultReactor();
  const grpc::Status status = ToGrpc(answer.status());
  if (status.ok()) response = *std::move(answer);
  reactor->Finish(status);
  return reactor;
}

absl::Status CheckIsMeant(const Job& job, const std::string& id) {
  if (id.empty() || id == job.lifecycle().record().id()) return absl::OkStatus();
  return absl::AbortedError("a new job has taken the place of the one that this was meant for");
}

v1::Caller CallerOf(const Context& context) {
  const auto word = [&](const char* key) {
    constexpr size_t kMaxBytes = 128;
    const auto given = context.client_metadata().find(key);
    if (given == context.client_metadata().end()) return std::string();
    return Printable({given->second.data(), std::min(given->second.size(), kMaxBytes)});
  };
  v1::Caller caller;
  caller.set_user(word(kUserKey));
  caller.set_call_id(word(kCallKey));
  const std::string peer = context.peer();  // Such as "ipv6:%5B::1%5D:7000".
  caller.set_address(Printable(
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}})));
  return caller;
}

// Callers are told apart by address and by token, so that no viewer can crowd out an operator.
std::string IdentityOf(const Context& context) {
  const std::string peer = context.peer();
  const auto token = context.client_metadata().find(kAuthorizationKey)->second;
  return peer.substr(0, peer.rfind(':')).append(token.data(), token.size());
}

class JobService final : public v1::JobService::CallbackService {
 public:
  explicit JobService(Coordinator& coordinator) : coordinator_(coordinator) {}

  Unary* GetStatus(Context* context, const v1::GetStatusRequest* request,
                   v1::GetStatusResponse* response) override {
    absl::StatusOr<v1::GetStatusResponse> answer = Ask(*context, server::GetStatus, *request);
    if (answer.ok()) answer->set_read_only(coordinator_.read_only());
    return Reply(context, std::move(answer), *response);
  }

  Unary* GetRank(Context* context, const v1::GetRankRequest* request,
                 v1::GetRankResponse* response) override {
    return Reply(context, Ask(*context, server::GetRank, *request), *response);
  }

  Streamed<v1::ListRanksResponse>* ListRanks(Context* context,
                                             const v1::ListRanksRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::ListRanks, *request), unread_);
  }

  Streamed<v1::GetTopologyResponse>* GetTopology(Context* context,
                                                 const v1::GetTopologyRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::GetTopology, *request), unread_);
  }

  Streamed<v1::GetProfilingResponse>* GetProfiling(
      Context* context, const v1::GetProfilingRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::GetProfiling, *request), unread_);
  }

  Streamed<v1::GetTimingsResponse>* GetTimings(Context* context,
                                               const v1::GetTimingsRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::GetTimings, *request), unread_);
  }

  Streamed<v1::ListStepsResponse>* ListSteps(Context* context,
                                             const v1::ListStepsRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::ListSteps, *request), unread_);
  }

  Streamed<v1::ListEventsResponse>* ListEvents(Context* context,
                                               const v1::ListEventsRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::ListEvents, *request), unread_);
  }

  Unary* GetDiagnosis(Context* context, const v1::GetDiagnosisRequest* request,
                      v1::GetDiagnosisResponse* response) override {
    return Reply(context, Ask(*context, server::GetDiagnosis, *request), *response);
  }

  Streamed<v1::GetStacksResponse>* GetStacks(Context* context,
                                             const v1::GetStacksRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::GetStacks, *request), unread_);
  }

  Streamed<v1::GetStragglersResponse>* GetStragglers(
      Context* context, const v1::GetStragglersRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::GetStragglers, *request), unread_);
  }

  Streamed<v1::GetExpertsResponse>* GetExperts(Context* context,
                                               const v1::GetExpertsRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::GetExperts, *request), unread_);
  }

  Streamed<v1::ListRecordsResponse>* ListRecords(Context* context,
                                                 const v1::ListRecordsRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::ListRecords, *request), unread_);
  }

  Streamed<v1::ListFactsResponse>* ListFacts(Context* context,
                                             const v1::ListFactsRequest* request) override {
    return new PieceWriter(context, Ask(*context, server::ListFacts, *request), unread_);
  }

  Unary* RequestStacks(Context* context, const v1::RequestStacksRequest* request,
                       v1::RequestStacksResponse* response) override {
    return Change(context, "", [&](Job& job, absl::Time now) {
      MUSTER_ASSIGN_OR_RETURN(const uint64_t number, job.RequestStacks(request->where(), now));
      response->set_request(number);
      return absl::OkStatus();
    });
  }

  Unary* SampleSteps(Context* context, const v1::SampleStepsRequest* /*request*/,
                     v1::SampleStepsResponse* /*response*/) override {
    return Change(context, "", [](Job& job, absl::Time now) { return job.SampleSteps(now); });
  }

  Unary* SetProfiling(Context* context, const v1::SetProfilingRequest* request,
                      v1::SetProfilingResponse* response) override {
    return Change(context, request->job_id(), [&](Job& job, absl::Time now) {
      MUSTER_ASSIGN_OR_RETURN(*response,
                              job.SetProfiling(request->selection(), now, CallerOf(*context)));
      return absl::OkStatus();
    });
  }

  Unary* ResetTimings(Context* context, const v1::ResetTimingsRequest* request,
                      v1::ResetTimingsResponse* /*response*/) override {
    return Change(context, request->job_id(), [&](Job& job, absl::Time /*now*/) {
      return job.ResetTimings(CallerOf(*context));
    });
  }

  Unary* Stop(Context* context, const v1::StopRequest* request,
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
      MUSTER_RETURN_IF_ERROR(CheckIsMeant(job, request->job_id()));
      job.Stop(CallerOf(*context));
      return absl::OkStatus();
    };
    coordinator_.Write(stop, Until::kJobEnded, reply);
    return reactor;
  }

 private:
  template <typename Request, typename Answer>
  Answer Ask(const Context& context, Answer (*query)(const Job&, const Request&, absl::Time),
             const Request& request) {
    const std::string caller = IdentityOf(context);
    if (!questions_.Allows(caller, SteadyNow())) {
      return absl::ResourceExhaustedError("too many questions from this address; ask less often");
    }
    return coordinator_.Read([&](const Job& job, absl::Time now) {
      Answer answer = query(job, request, now);
      questions_.Charge(caller, std::max(kLeastCostOfQuestion, 2 * (SteadyNow() - now)), now);
      return answer;
    });
  }

  Unary* Change(Context* context, const std::string& job_id,
                const std::function<absl::Status(Job&, absl::Time)>& change) {
    const auto checked = [&](Job& job, absl::Time now) {
      MUSTER_RETURN_IF_ERROR(CheckIsMeant(job, job_id));
      const std::string caller = IdentityOf(*context);
      if (!changes_.Allows(caller, now)) {
        return absl::ResourceExhaustedError("too many changes from this address; wait a second");
      }
      changes_.Charge(caller, kCostOfChange, now);
      return change(job, now);
    };
    Unary* reactor = context->DefaultReactor();
    coordinator_.Write(checked, Until::kStored,
                       [reactor](const absl::Status& status) { reactor->Finish(ToGrpc(status)); });
    return reactor;
  }

  Coordinator& coordinator_;
  RateLimit questions_{kCallBurst};
  RateLimit changes_{kCallBurst};
  UnreadAnswers unread_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewJobService(Coordinator& coordinator) {
  return std::make_unique<JobService>(coordinator);
}

}  // namespace muster::server
