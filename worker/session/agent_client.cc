#include "worker/session/agent_client.h"

#include <cstdlib>

#include "worker/comm/deadline.h"

namespace muster::internal {
namespace {

Result<std::string> RequireVariable(const char* name) {
  if (const char* value = std::getenv(name)) return std::string(value);
  return FailedPrecondition(name, " is not set: start this program with `muster run -n N -- ",
                            "COMMAND` or `muster-worker -- COMMAND`");
}

Result<int> RequireNumber(const char* name) {
  MUSTER_ASSIGN_OR_RETURN(const std::string text, RequireVariable(name));
  const int64_t number = ParseInt(text).value_or(-1);
  if (number < 0 || number > INT32_MAX) {
    return InvalidArgument(name, " is '", text, "', not a count");
  }
  return static_cast<int>(number);
}

}  // namespace

Result<AgentContact> AgentClient::ContactFromEnvironment() {
  AgentContact contact;
  MUSTER_ASSIGN_OR_RETURN(contact.socket, RequireVariable(ipc::kAgentVariable));
  MUSTER_ASSIGN_OR_RETURN(contact.generation, RequireNumber(ipc::kGenerationVariable));
  MUSTER_ASSIGN_OR_RETURN(contact.local_rank, RequireNumber("LOCAL_RANK"));
  return contact;
}

Result<AgentClient::Attachment> AgentClient::Attach() {
  MUSTER_ASSIGN_OR_RETURN(ipc::Packet reply, Ask(ipc::Verb::kAttach, "", "", timeout_));
  MUSTER_ASSIGN_OR_RETURN(ipc::Welcome welcome, ipc::DecodeWelcome(reply.bytes));
  MUSTER_ASSIGN_OR_RETURN(ipc::SharedPage page, ipc::SharedPage::Map(std::move(reply.descriptor)));
  return Attachment{std::move(welcome), std::move(page)};
}

Status AgentClient::Set(const std::string& key, const std::string& value) {
  return Ask(ipc::Verb::kSet, key, value, timeout_).status();
}

Result<std::string> AgentClient::Get(const std::string& key, std::chrono::milliseconds timeout) {
  MUSTER_ASSIGN_OR_RETURN(ipc::Packet reply, Ask(ipc::Verb::kGet, key, "", timeout));
  return std::move(reply.bytes);
}

Result<ipc::Packet> AgentClient::Ask(ipc::Verb verb, const std::string& key,
                                     const std::string& value,
                                     std::chrono::milliseconds timeout) const {
  MUSTER_ASSIGN_OR_RETURN(
      const UniqueFd socket,
      ipc::Connect(contact_.socket, std::chrono::ceil<std::chrono::seconds>(timeout)));
  MUSTER_RETURN_IF_ERROR(ipc::Send(
      socket, ipc::EncodeRequest({verb, contact_.generation, contact_.local_rank, key, value})));
  for (Deadline deadline(timeout); !ipc::HasInput(socket, kInterruptInterval);) {
    if (deadline.Pause()) continue;
    if (key.empty()) return deadline.Missed("attaching to muster-worker");
    const Status missed = deadline.Missed(StrCat("the rendezvous on '", key, "'"));
    return Error(missed.code(), missed.message(),
                 ". Is musterd running, and does every member make this group?");
  }
  Result<ipc::Packet> reply = ipc::Receive(socket, timeout);
  if (!reply.ok()) return reply;
  MUSTER_ASSIGN_OR_RETURN(reply->bytes, ipc::DecodeReply(reply->bytes));
  return reply;
}

}  // namespace muster::internal
