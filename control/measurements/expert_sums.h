// How the load on the experts adds up. The agent does it for its workers, and the daemon for the
// agents.
#pragma once

#include <compare>
#include <map>
#include <string>
#include <vector>

#include "muster/v1/experts.pb.h"

namespace muster {

// Whether its numbers fit together, and are within the limits.
bool IsWellFormed(const v1::ExpertLoad& load);

// Holds at most kMaxLoadLayers layers, with kMaxLoadExperts experts between them.
class ExpertSums {
 public:
  struct Key {
    static Key Of(const v1::ExpertLoad& load) {
      return {load.layer(), load.num_experts(), load.num_ranks()};
    }
    auto operator<=>(const Key&) const = default;

    std::string name;
    int num_experts;
    int num_ranks;
  };
  struct Sum {
    std::vector<uint64_t> rows;  // By expert.
    uint64_t dropped = 0;
    v1::DispatchSums dispatches;
    std::vector<uint64_t> rows_after_lending;  // By member of the group.
  };

  // `load` is well formed. Returns false if its layer is a new one, and there is no room.
  bool Add(const v1::ExpertLoad& load);
  // Leaves out the experts and the ranks at either end that have no rows.
  v1::ExpertLoad ToMessage(const Key& key) const;
  // Removes one layer. There must be one.
  v1::ExpertLoad Take();

  const std::map<Key, Sum>& layers() const { return layers_; }

 private:
  std::map<Key, Sum> layers_;
  size_t num_experts_ = 0;
};

}  // namespace muster
