// How libmuster reports failure. It throws no exceptions of its own.
#pragma once

#include <string>
#include <utility>
#include <variant>

namespace muster {

// The values are gRPC's, for the codes that both have.
enum class StatusCode {
  kOk = 0,
  kCancelled = 1,           // The program ended a wait: see SetInterruptCheck.
  kInvalidArgument = 3,     // The caller's input is wrong. Nothing was changed.
  kDeadlineExceeded = 4,    // A wait ran out.
  kResourceExhausted = 8,   // Memory ran out, or a limit was reached.
  kFailedPrecondition = 9,  // The call is not possible here or now.
  kAborted = 10,            // The job has failed elsewhere, and the message says where.
  kInternal = 13,           // The device or the operating system reported an error.
  kUnavailable = 14,        // A peer or the agent cannot be reached.
};

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

// A value, or the reason why there is none. Check ok() before using the value.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : state_(std::move(value)) {}
  Result(Status error) : state_(std::move(error)) {}

  bool ok() const { return state_.index() == 0; }
  Status status() const { return ok() ? Status() : std::get<1>(state_); }

  T& operator*() & { return std::get<0>(state_); }
  const T& operator*() const& { return std::get<0>(state_); }
  T&& operator*() && { return std::get<0>(std::move(state_)); }
  T* operator->() { return &**this; }
  const T* operator->() const { return &**this; }

 private:
  std::variant<T, Status> state_;
};

}  // namespace muster

// These two also work with absl::Status and absl::StatusOr.
#define MUSTER_RETURN_IF_ERROR(expression)                        \
  do {                                                            \
    if (auto muster_status = (expression); !muster_status.ok()) { \
      return muster_status;                                       \
    }                                                             \
  } while (false)

#define MUSTER_ASSIGN_OR_RETURN(target, ...) \
  MUSTER_ASSIGN_IMPL(MUSTER_CONCAT(muster_result_, __LINE__), target, __VA_ARGS__)

#define MUSTER_CONCAT_IMPL(a, b) a##b
#define MUSTER_CONCAT(a, b) MUSTER_CONCAT_IMPL(a, b)
#define MUSTER_ASSIGN_IMPL(result, target, ...) \
  auto result = (__VA_ARGS__);                  \
  if (!result.ok()) return result.status();     \
  target = *std::move(result)
