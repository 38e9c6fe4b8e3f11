#include "tests/library/fake_agent.h"

#include <list>
#include <map>

#include "common/text.h"
#include "tests/matchers.h"

namespace muster::test {

FakeAgent::FakeAgent(const LayoutSpec& layout, DeviceKind device)
    : layout_(layout),
      device_(device),
      socket_(StrCat("/tmp/muster-test-", getpid(), "-", this)),
      listener_(Must(ipc::Listen(socket_))) {
  for (int rank = 0; rank < layout.world; ++rank) pages_.push_back(Must(ipc::SharedPage::Create()));
  thread_ = std::jthread([this](const std::stop_token& stop) { Serve(stop); });
}

FakeAgent::~FakeAgent() { unlink(socket_.c_str()); }

void FakeAgent::Serve(const std::stop_token& stop) {
  std::map<std::string, std::string> values;
  std::list<std::pair<UniqueFd, ipc::Request>> waiting;
  const auto answer = [&](const auto& caller) {
    const auto& [socket, request] = caller;
    const int rank = request.local_rank;
    if (request.verb == ipc::Verb::kAttach) {
      const std::string welcome = ipc::EncodeWelcome({layout_, rank, device_, rank, "127.0.0.1"});
      Must(ipc::Send(socket, ipc::EncodeReply(welcome), pages_[rank].descriptor()));
      return true;
    }
    if (request.verb == ipc::Verb::kSet) values[request.key] = request.value;
    if (!values.contains(request.key)) return false;
    std::ignore = ipc::Send(socket, ipc::EncodeReply(values[request.key]));
    return true;
  };
  while (!stop.stop_requested()) {
    if (UniqueFd socket = ipc::Accept(listener_); socket.valid()) {
      const ipc::Packet packet = Must(ipc::Receive(socket, std::chrono::seconds(30)));
      waiting.emplace_back(std::move(socket), Must(ipc::DecodeRequest(packet.bytes)));
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
    waiting.remove_if(answer);
  }
}

}  // namespace muster::test
