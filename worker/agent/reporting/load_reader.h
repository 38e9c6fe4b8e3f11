#pragma once

#include <vector>

#include "worker/agent/reporting/batcher.h"

namespace muster::agent {

// Follows the load on the experts on one worker's page, and trusts nothing there.
class LoadReader {
 public:
  // Moves what the page has gained into `batcher`.
  void Read(Page& page, Batcher& batcher);

 private:
  struct Layer {
    v1::ExpertLoad load;                       // With its latest gain.
    DispatchCounters<uint64_t> counters = {};  // The page's, as they were last read.
  };

  void LearnLayers(const Page& page);

  std::vector<Layer> layers_;
  std::vector<uint64_t> expert_counters_;  // The page's, as they were last read.
  uint64_t num_lost_loads_ = 0;
};

}  // namespace muster::agent
