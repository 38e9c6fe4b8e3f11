#pragma once

#include <algorithm>
#include <utility>

#include <muster/tensor.h>

namespace muster::test {

// Counts the bytes that are in use. It must outlive its buffers, and is for one thread.
class MeteredAllocator final : public Allocator {
 public:
  explicit MeteredAllocator(Allocator& inner) : inner_(inner) {}

  Result<Buffer> Allocate(size_t bytes, Stream stream) override {
    MUSTER_ASSIGN_OR_RETURN(const Buffer buffer, inner_.Allocate(bytes, stream));
    peak_ = std::max(peak_, in_use_ += bytes);
    return Buffer(buffer.get(), [this, buffer, bytes](void*) { in_use_ -= bytes; });
  }

  // The most that was in use since the last call, beyond what still is.
  size_t TakeScratchBytes() { return std::exchange(peak_, in_use_) - in_use_; }

 private:
  Allocator& inner_;
  size_t in_use_ = 0;
  size_t peak_ = 0;
};

}  // namespace muster::test
