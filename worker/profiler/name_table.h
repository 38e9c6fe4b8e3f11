#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string_view>

#include "common/page.h"

namespace muster::internal {

// Numbers the names of ops, labels and groups, and keeps them on the page for the agent.
class NameTable {
 public:
  explicit NameTable(Page& page) : page_(page) {}

  // Takes no lock, and may run beside Add.
  std::optional<NameId> Find(std::string_view name) const;
  // Gives `name` the id size(). One thread at a time, and only while there is room.
  void Add(std::string_view name);

  NameId size() const { return static_cast<NameId>(page_.num_names.load()); }
  bool full() const { return size() == kMaxNames; }

 private:
  // The slot that holds `name`, or else the empty one where it belongs.
  size_t SlotOf(std::string_view name, NameId& entry) const;

  Page& page_;
  std::array<std::atomic<NameId>, 2 * kMaxNames> slots_ = {};  // An id plus 1, or 0 if empty.
};

}  // namespace muster::internal
