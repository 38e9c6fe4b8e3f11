// Unix sockets that keep message boundaries and can carry a descriptor.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include <muster/status.h>

#include "common/unique_fd.h"

namespace muster::ipc {

inline constexpr size_t kMaxPacketBytes = size_t{192} * 1024;

struct Packet {
  std::string bytes;
  UniqueFd descriptor;
};

// Replaces any socket at `path`. Accepting from it does not block.
Result<UniqueFd> Listen(const std::string& path);
// Invalid if nobody is waiting.
UniqueFd Accept(const UniqueFd& listener);
// The process that connected, or 0 if it is in a namespace that this one cannot see.
pid_t PeerOf(const UniqueFd& socket);
Result<UniqueFd> Connect(const std::string& path, std::chrono::seconds timeout);

// Never blocks.
Status Send(const UniqueFd& socket, std::string_view bytes, int descriptor = -1);
// kUnavailable if the other side has closed, and kResourceExhausted if it has sent too much.
Result<Packet> Receive(const UniqueFd& socket, std::chrono::milliseconds timeout);
// Whether Receive would return at once. A signal may cut the wait short.
bool HasInput(const UniqueFd& socket, std::chrono::milliseconds patience);

}  // namespace muster::ipc
