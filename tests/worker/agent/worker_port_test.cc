#include "worker/agent/loop/worker_port.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <filesystem>

#include "common/text.h"
#include "tests/support/matchers.h"
#include "worker/ipc/page.h"

namespace muster::test {
namespace {

using agent::WorkerPort;

class Port : public ::testing::Test, public agent::WorkerHandler {
 protected:
  Port() {
    rlimit files;  // This process has both ends of every connection.
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  ~Port() override { unlink(path_.c_str()); }

  Result<agent::Admission> Attach(const ipc::Request& /*request*/, pid_t /*caller*/) override {
    return agent::Admission{{}, -1};
  }
  Result<int> OpenSnapshots(const ipc::Request& request, pid_t /*caller*/) override {
    MUSTER_RETURN_IF_ERROR(ipc::DecodeSnapshotRequest(request.value).status());
    return -1;
  }
  Result<int64_t> GenerationFor(int64_t theirs) const override { return theirs; }

  UniqueFd Connect() const { return Must(ipc::Connect(path_, std::chrono::seconds(1))); }
  UniqueFd Ask(const ipc::Request& request) {
    UniqueFd socket = Connect();
    Must(ipc::Send(socket, ipc::EncodeRequest(request)));
    Serve();
    return socket;
  }
  void Serve() { port_.Serve(*this, now_); }
  size_t num_callers() const { return port_.descriptors().size() - 1; }

  static std::string AnswerAt(const UniqueFd& socket) {
    const Result<ipc::Packet> packet = ipc::Receive(socket, std::chrono::milliseconds(0));
    return packet.ok() ? ErrorOf(ipc::DecodeReply(packet->bytes)) : "none";
  }

  const std::string path_ =
      std::filesystem::temp_directory_path() / ("muster-port-" + std::to_string(getpid()));
  WorkerPort port_{Must(ipc::Listen(path_))};
  WorkerPort::Time now_;
};

TEST_F(Port, PassesOnTheDaemonsRefusal) {
  const UniqueFd socket = Ask({ipc::Verb::kSet, 1, 0, "key", "value"});
  v1::StoreReply reply;
  reply.set_id(port_.TakeRequests().at(0).id());
  reply.set_refusal("no room");
  port_.OnReply(reply);
  EXPECT_THAT(AnswerAt(socket), Mentions("no room"));
}

TEST_F(Port, RefusesAMessageOverTheLimit) {
  const UniqueFd socket = Connect();
  const std::string bytes(ipc::kMaxPacketBytes + 1, '1');
  ASSERT_EQ(send(socket.get(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
  Serve();
  EXPECT_THAT(AnswerAt(socket), Mentions("196609 bytes", "limit of 196608"));
}

TEST_F(Port, ARefusalArrivesThoughMoreWasSent) {
  const UniqueFd socket = Connect();
  const std::string version = StrCat(kPageVersion);
  for (int i = 0; i < 2; ++i) Must(ipc::Send(socket, StrCat(version.size(), ":", version, "1")));
  Serve();
  EXPECT_THAT(AnswerAt(socket), Mentions("malformed"));
}

TEST_F(Port, DropsTheSilentAndKeepsThoseWhoWait) {
  const UniqueFd silent = Connect();
  const UniqueFd waiting = Ask({.verb = ipc::Verb::kGet, .key = "key"});
  now_ += WorkerPort::kSilencePatience - std::chrono::seconds(1);
  Serve();
  EXPECT_EQ(num_callers(), 2);
  now_ += std::chrono::seconds(1);
  Serve();
  EXPECT_THAT(AnswerAt(silent), Mentions("heard nothing in 30 s"));
  EXPECT_EQ(AnswerAt(waiting), "none");
  EXPECT_EQ(num_callers(), 1);
}

TEST_F(Port, AFloodIsTakenInTurnsAndCostsOnlyItsOwnProcess) {
  // Another process makes this connection, which is the oldest and is silent too.
  const UniqueFd other(socket(AF_UNIX, SOCK_SEQPACKET, 0));
  sockaddr_un address = {.sun_family = AF_UNIX};
  path_.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const pid_t child = fork();
  if (child == 0) {
    _exit(connect(other.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)));
  }
  waitpid(child, nullptr, 0);

  std::vector<UniqueFd> flood;
  while (flood.size() < 100) flood.push_back(Connect());
  Serve();
  EXPECT_LT(num_callers(), flood.size());
  while (flood.size() < WorkerPort::kMaxCallers + 100) {
    flood.push_back(Connect());
    Serve();
  }
  EXPECT_EQ(num_callers(), WorkerPort::kMaxCallers);
  EXPECT_THAT(AnswerAt(flood[0]), Mentions("at most 512 connections", "this process has 512"));

  Must(ipc::Send(other, ipc::EncodeRequest({})));
  Serve();
  EXPECT_EQ(AnswerAt(other), "OK");
}

TEST_F(Port, WhenAllAreWaitingTheNewestIsRefused) {
  std::vector<UniqueFd> waiting;
  while (waiting.size() <= WorkerPort::kMaxCallers) {
    waiting.push_back(Ask({.verb = ipc::Verb::kGet, .key = "key"}));
  }
  EXPECT_EQ(AnswerAt(waiting.front()), "none");
  EXPECT_THAT(AnswerAt(waiting.back()), Mentions("at most 512 connections"));
  EXPECT_EQ(port_.TakeRequests().size(), WorkerPort::kMaxCallers);
}

}  // namespace
}  // namespace muster::test
