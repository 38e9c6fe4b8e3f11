#pragma once

#include <cstdint>
#include <utility>

#include <muster/types.h>

namespace muster {
namespace internal {
struct TimedOp;
}

// A stretch of work that is timed if the profiling selection picks it. It ends when it goes out of
// scope, which must be before its session closes.
class MUSTER_EXPORT [[nodiscard]] Region {
 public:
  Region() = default;
  explicit Region(internal::TimedOp* op) : op_(op) {}
  Region(Region&& other) noexcept : op_(std::exchange(other.op_, nullptr)) {}
  Region& operator=(Region other) noexcept {
    std::swap(op_, other.op_);
    return *this;
  }
  ~Region() {
    if (op_ != nullptr) End();
  }

  // For work whose size is known only after it has begun.
  void SetBytes(uint64_t bytes);

 private:
  void End();

  internal::TimedOp* op_ = nullptr;  // Null if the region is not selected.
};

}  // namespace muster
