#pragma once

#include <muster/session.h>

#include "worker/ipc/messages.h"
#include "worker/ipc/shared_page.h"
#include "worker/ipc/socket.h"

namespace muster::internal {

// A worker's requests to its agent. Each has its own connection, so threads and forked children
// cannot get in each other's way.
class AgentClient final : public Store {
 public:
  struct Attachment {
    ipc::Welcome welcome;
    ipc::SharedPage page;
  };

  static Result<AgentContact> ContactFromEnvironment();
  explicit AgentClient(AgentContact contact) : contact_(std::move(contact)) {}

  const AgentContact& contact() const { return contact_; }
  // How long Set waits for a daemon that is away.
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  Result<Attachment> Attach();
  Status Set(const std::string& key, const std::string& value) override;
  Result<std::string> Get(const std::string& key, std::chrono::milliseconds timeout) override;

 private:
  // The reply's value is in the packet's bytes.
  Result<ipc::Packet> Ask(ipc::Verb verb, const std::string& key, const std::string& value,
                          std::chrono::milliseconds timeout) const;

  AgentContact contact_;
  std::chrono::milliseconds timeout_ = std::chrono::seconds(60);
};

}  // namespace muster::internal
