#pragma once

#include <list>
#include <vector>

#include "worker/agent/crew.h"
#include "worker/ipc/socket.h"

namespace muster::agent {

// The socket at which workers attach, and through which they reach the daemon's key-value store.
// Nothing here blocks.
class WorkerPort {
 public:
  explicit WorkerPort(UniqueFd listener) : listener_(std::move(listener)) {}

  // Serve has work to do when one of these is readable.
  std::vector<int> descriptors() const;

  // Answers what it can, and refuses callers from other generations. `crew` may be null.
  void Serve(Crew* crew, int64_t generation);

  // The store requests that have yet to be sent on the current stream.
  std::vector<v1::StoreRequest> TakeRequests();
  void OnReply(const v1::StoreReply& reply);
  void OnReconnected();

 private:
  struct Caller {
    UniqueFd socket;
    std::optional<v1::StoreRequest> request;  // Absent until it has been read.
    bool sent = false;
  };

  // These return whether they are done with the caller.
  bool Listen(Caller& caller, Crew* crew, int64_t generation);
  bool Handle(Caller& caller, const ipc::Request& request, Crew& crew);
  static bool Answer(const Caller& caller, const Result<std::string>& reply, int descriptor = -1);

  UniqueFd listener_;
  std::list<Caller> callers_;
  uint64_t last_request_id_ = 0;
};

}  // namespace muster::agent
