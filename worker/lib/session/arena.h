#pragma once

#include <vector>

#include "worker/lib/session/operation.h"

namespace muster::internal {

// Lays several arrays out in one allocation, in the order in which they are added.
class Arena {
 public:
  // Allocate sets `array`, which must be there until then.
  template <typename T>
  void Add(T*& array, int64_t count) {
    AddBytes(array, count * sizeof(T));
  }
  template <typename T>
  void AddBytes(T*& array, size_t bytes) {
    constexpr size_t kAlignment = 64;
    const auto set = [](void* pointer, void* to) {
      *static_cast<T**>(pointer) = static_cast<T*>(to);
    };
    arrays_.push_back({static_cast<void*>(&array), set, bytes_});
    bytes_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  size_t bytes() const { return bytes_; }

  Result<Buffer> Allocate(const Operation& op) const {
    MUSTER_ASSIGN_OR_RETURN(Buffer memory, op.NewBuffer(bytes_));
    Assign(memory.get());
    return memory;
  }
  // Sets the arrays as Allocate does, in memory that the caller has.
  void Assign(void* memory) const {
    for (const auto& [pointer, set, offset] : arrays_) {
      set(pointer, static_cast<char*>(memory) + offset);
    }
  }

 private:
  struct Entry {
    void* pointer;
    void (*set)(void* pointer, void* to);
    size_t offset;
  };

  std::vector<Entry> arrays_;
  size_t bytes_ = 0;
};

}  // namespace muster::internal
