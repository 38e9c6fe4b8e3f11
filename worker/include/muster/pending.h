// A call that has been started, and runs beside the caller's other work.
#pragma once

#include <memory>
#include <utility>

#include <muster/status.h>
#include <muster/types.h>

namespace muster {
namespace internal {
class Overlap;
MUSTER_EXPORT Status Join(Overlap* overlap);
}  // namespace internal

// Until Wait, leave the call's inputs alive and unchanged. Dropping it waits too.
template <typename T>
class [[nodiscard]] Pending {
 public:
  Pending() = default;
  Pending(std::shared_ptr<T> value, std::shared_ptr<internal::Overlap> overlap)
      : value_(std::move(value)), overlap_(std::move(overlap)) {}
  Pending(Pending&&) noexcept = default;
  Pending& operator=(Pending&&) noexcept = default;

  // Returns the call's result or its error, once. On the GPU, later work on the stream that the
  // call was given waits for an event, and the host does not wait. On the CPU it does.
  Result<T> Wait() {
    const Pending taken = std::move(*this);
    MUSTER_RETURN_IF_ERROR(internal::Join(taken.overlap_.get()));
    return std::move(*taken.value_);
  }

 private:
  std::shared_ptr<T> value_;
  std::shared_ptr<internal::Overlap> overlap_;
};

}  // namespace muster
