#pragma once

#include <thread>
#include <vector>

#include <muster/muster.h>

#include "worker/ipc/messages.h"
#include "worker/ipc/shared_page.h"
#include "worker/ipc/socket.h"

namespace muster::test {

// Stands in for an agent and its daemon, on the real socket and the real pages. All ranks are on
// its host, and on the GPU rank r has device r.
class FakeAgent {
 public:
  FakeAgent(const LayoutSpec& layout, DeviceKind device);
  ~FakeAgent();

  AgentContact ContactFor(int rank) const { return {socket_, 1, rank}; }
  Page& page(int rank) const { return *pages_[rank]; }

 private:
  void Serve(const std::stop_token& stop);

  LayoutSpec layout_;
  DeviceKind device_;
  std::string socket_;
  UniqueFd listener_;
  std::vector<ipc::SharedPage> pages_;
  std::jthread thread_;
};

}  // namespace muster::test
