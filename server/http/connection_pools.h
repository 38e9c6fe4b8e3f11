#pragma once

#include <sys/socket.h>

#include <deque>

#include <absl/synchronization/mutex.h>

namespace muster::server {

// Bounds the open connections without ever refusing one: a newcomer ends the one that has gone
// longest without asking. Those that have shown a token have a pool of their own. Any thread may
// use it.
class ConnectionPools {
 public:
  static constexpr size_t kSizeOfEach = 64;

  void AddStranger(int socket) {
    const absl::MutexLock lock(&mutex_);
    Append(socket, strangers_);
  }

  void Trust(int socket) {
    const absl::MutexLock lock(&mutex_);
    if (Erase(socket)) Append(socket, trusted_);
  }

  // Call it before the socket is closed, since its number will be used again.
  void Remove(int socket) {
    const absl::MutexLock lock(&mutex_);
    Erase(socket);
  }

 private:
  static void Append(int socket, std::deque<int>& pool) {
    pool.push_back(socket);
    if (pool.size() <= kSizeOfEach) return;
    shutdown(pool.front(), SHUT_RDWR);
    pool.pop_front();
  }

  bool Erase(int socket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::erase(strangers_, socket) + std::erase(trusted_, socket) > 0;
  }

  absl::Mutex mutex_;
  std::deque<int> strangers_ ABSL_GUARDED_BY(mutex_);
  std::deque<int> trusted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace muster::server
