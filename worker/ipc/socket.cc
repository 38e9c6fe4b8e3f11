#include "worker/ipc/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>

#include "common/errors.h"

namespace muster::ipc {
namespace {

Result<sockaddr_un> AddressOf(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return InvalidArgument("the socket path '", path, "' is too long");
  }
  path.copy(address.sun_path, path.size());
  return address;
}

// A msghdr with room for one descriptor.
struct Envelope {
  Envelope(const char* data, size_t size) : payload{const_cast<char*>(data), size} {}

  iovec payload;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header = {.msg_iov = &payload,
                   .msg_iovlen = 1,
                   .msg_control = control,
                   .msg_controllen = CMSG_LEN(sizeof(int))};
};

Status CheckSize(size_t bytes) {
  if (bytes <= kMaxPacketBytes) return {};
  return Error(StatusCode::kResourceExhausted, "a message of ", bytes,
               " bytes is over the agent's limit of ", kMaxPacketBytes);
}

Status AwaitInput(const UniqueFd& socket, std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!HasInput(socket, std::min(timeout, std::chrono::milliseconds(100)))) {
    if (std::chrono::steady_clock::now() >= deadline) {
      return Error(StatusCode::kDeadlineExceeded, "no answer in ", timeout.count() / 1e3, " s");
    }
  }
  return {};
}

}  // namespace

Result<UniqueFd> Listen(const std::string& path) {
  MUSTER_ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  UniqueFd listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  unlink(path.c_str());
  if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return SystemError("cannot listen at ", path);
  }
  return listener;
}

UniqueFd Accept(const UniqueFd& listener) {
  return UniqueFd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
}

pid_t PeerOf(const UniqueFd& socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

Result<UniqueFd> Connect(const std::string& path, std::chrono::seconds timeout) {
  MUSTER_ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  UniqueFd connection(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const timeval limit = {.tv_sec = timeout.count()};
  setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
  if (TEMP_FAILURE_RETRY(connect(connection.get(), reinterpret_cast<const sockaddr*>(&address),
                                 sizeof(address))) != 0) {
    return Status(StatusCode::kUnavailable,
                  SystemError("cannot reach muster-worker at ", path).message());
  }
  return connection;
}

Status Send(const UniqueFd& socket, std::string_view bytes, int descriptor) {
  MUSTER_RETURN_IF_ERROR(CheckSize(bytes.size()));
  Envelope envelope(bytes.data(), bytes.size());
  if (descriptor >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  } else {
    envelope.header.msg_controllen = 0;
  }
  if (sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) {
    return SystemError("cannot write to the agent's socket");
  }
  return {};
}

bool HasInput(const UniqueFd& socket, std::chrono::milliseconds patience) {
  pollfd input = {socket.get(), POLLIN};
  return poll(&input, 1, static_cast<int>(patience.count())) > 0;
}

Result<Packet> Receive(const UniqueFd& socket, std::chrono::milliseconds timeout) {
  MUSTER_RETURN_IF_ERROR(AwaitInput(socket, timeout));
  Packet packet{std::string(kMaxPacketBytes, '\0')};
  Envelope envelope(packet.bytes.data(), packet.bytes.size());
  constexpr int kFlags = MSG_CMSG_CLOEXEC | MSG_DONTWAIT | MSG_TRUNC;
  ssize_t size = recvmsg(socket.get(), &envelope.header, kFlags);
  // The other side closed without reading. Its refusal, if it gave one, comes after this error.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(socket.get(), &envelope.header, kFlags);
  // Even an empty message can carry a descriptor, which must be closed.
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header); size >= 0 && rights != nullptr) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
    packet.descriptor = UniqueFd(descriptor);
  }
  if (size <= 0) return Error(StatusCode::kUnavailable, "the agent's socket was closed");
  MUSTER_RETURN_IF_ERROR(CheckSize(size));
  packet.bytes.resize(size);
  return packet;
}

}  // namespace muster::ipc
