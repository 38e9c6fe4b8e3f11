#pragma once

#include <atomic>
#include <chrono>

#include "common/errors.h"

namespace muster::internal {

inline constexpr std::chrono::milliseconds kInterruptInterval(100);

inline std::atomic<bool (*)()> interrupt_check = nullptr;

// Runs the program's code, so hold no lock that the background thread takes.
inline bool IsInterrupted() {
  const auto check = interrupt_check.load();
  return check != nullptr && check();
}

inline Status Interrupted(std::string_view what) {
  return Error(StatusCode::kCancelled, what, " was interrupted");
}

}  // namespace muster::internal
