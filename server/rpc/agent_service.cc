#include <deque>

#include "control/channel.h"
#include "muster/v1/agent.grpc.pb.h"
#include "server/rpc/services.h"

namespace muster::server {
namespace {

// Deletes itself when gRPC is done with it. The Coordinator's lock comes before this one's.
class AgentStream final : public grpc::ServerBidiReactor<v1::AgentMessage, v1::DaemonMessage>,
                          public AgentChannel {
 public:
  explicit AgentStream(Coordinator& coordinator) : coordinator_(coordinator) {
    StartRead(&incoming_);
  }

  void Send(v1::DaemonMessage message) override {
    const absl::MutexLock lock(&mutex_);
    if (closing_) return;
    outgoing_.push_back(std::move(message));
    if (outgoing_.size() == 1) StartWrite(&outgoing_.front());
  }

  void Close(const absl::Status& status) override {
    const absl::MutexLock lock(&mutex_);
    if (closing_) return;
    closing_ = ToGrpc(status);
    if (outgoing_.empty()) Finish(*closing_);
  }

 private:
  void OnReadDone(bool ok) override {
    const absl::Status status = ok ? coordinator_.OnMessage(*this, agent_, incoming_)
                                   : absl::UnavailableError("the stream has ended");
    if (!status.ok()) {
      coordinator_.OnClosed(*this, agent_);
      Close(status);
      return;
    }
    const absl::MutexLock lock(&mutex_);
    if (!closing_) StartRead(&incoming_);
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(&mutex_);
    outgoing_.pop_front();
    if (!ok) {
      outgoing_.clear();
      if (!closing_) closing_ = grpc::Status::CANCELLED;
    }
    if (!outgoing_.empty()) {
      StartWrite(&outgoing_.front());
    } else if (closing_) {
      Finish(*closing_);
    }
  }

  void OnDone() override {
    coordinator_.OnClosed(*this, agent_);
    // Whoever called Finish may not have released the lock yet.
    mutex_.Lock();
    mutex_.Unlock();
    delete this;
  }

  Coordinator& coordinator_;
  AgentId agent_;
  v1::AgentMessage incoming_;

  absl::Mutex mutex_;
  std::deque<v1::DaemonMessage> outgoing_ ABSL_GUARDED_BY(mutex_);  // The front is being written.
  std::optional<grpc::Status> closing_ ABSL_GUARDED_BY(mutex_);
};

class AgentService final : public v1::AgentService::CallbackService {
 public:
  explicit AgentService(Coordinator& coordinator) : coordinator_(coordinator) {}

  grpc::ServerBidiReactor<v1::AgentMessage, v1::DaemonMessage>* Attach(
      grpc::CallbackServerContext* /*context*/) override {
    return new AgentStream(coordinator_);
  }

 private:
  Coordinator& coordinator_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewAgentService(Coordinator& coordinator) {
  return std::make_unique<AgentService>(coordinator);
}

}  // namespace muster::server
