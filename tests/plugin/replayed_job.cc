// A job that knows only NCCL, for the end-to-end tests. It reduces until it is ended.
#include <dlfcn.h>

#include <cstdlib>

#include "tests/plugin/nccl_replay.h"

int main() {
  void* library = dlopen(std::getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW | RTLD_LOCAL);
  const auto* plugin =
      static_cast<muster::internal::nccl::Profiler*>(dlsym(library, "ncclProfiler_v5"));
  const int rank = std::atoi(std::getenv("SLURM_PROCID"));
  const int size = std::atoi(std::getenv("SLURM_STEP_NUM_TASKS"));
  muster::test::ReplayedCommunicator world(*plugin, rank, size);
  while (true) {
    world.Issue({{}});
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}
