#pragma once

#include <filesystem>
#include <functional>

#include "worker/programs/trainer/model.h"

namespace muster::trainer {

struct TrainOptions {
  int64_t steps = 0;  // 0 for no end.
  // How many experts each rank may borrow in a step, to even out the rows. Snapshots and
  // checkpoints do not depend on it.
  int spare_experts = 0;
  // Given some steps' losses, ever more rarely, and the last. Each costs a wait for the device.
  std::function<void(int64_t step, float loss)> log;
  // Training is saved to this file every so many steps, and goes on from it if there is no
  // snapshot.
  std::filesystem::path checkpoint;
  int64_t checkpoint_every = 50;
};

// dp splits the batch's sequences, cp their positions, and ep the experts. Ranks that differ only
// in tp or pp all compute the same.
Status Train(Session& session, const Corpus& corpus, const TrainOptions& options);

}  // namespace muster::trainer
