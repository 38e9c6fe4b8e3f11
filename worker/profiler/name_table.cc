#include "worker/profiler/name_table.h"

namespace muster::internal {
namespace {

// As the page will hold it.
std::string_view Cut(std::string_view name) {
  return name.substr(0, std::min(name.find('\0'), kMaxNameBytes));
}

}  // namespace

std::optional<NameId> NameTable::Find(std::string_view name) const {
  NameId entry = 0;
  SlotOf(Cut(name), entry);
  if (entry == 0) return std::nullopt;
  return entry - 1;
}

void NameTable::Add(std::string_view name) {
  const NameId id = size();
  page_.names[id] = Name::From(name);
  page_.num_names.store(id + 1, std::memory_order_release);
  NameId entry = 0;
  slots_[SlotOf(Cut(name), entry)].store(id + 1, std::memory_order_release);
}

size_t NameTable::SlotOf(std::string_view name, NameId& entry) const {
  for (size_t probe = std::hash<std::string_view>()(name);; ++probe) {
    const size_t slot = probe % slots_.size();
    entry = slots_[slot].load(std::memory_order_acquire);
    if (entry == 0 || page_.names[entry - 1].view() == name) return slot;
  }
}

}  // namespace muster::internal
