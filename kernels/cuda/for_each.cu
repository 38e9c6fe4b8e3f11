#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/launch.cuh"

namespace muster::kernels {
namespace {

template <typename Function>
struct Loop {
  Function function;
  int64_t count;
};

template <typename Function>
__global__ void RunLoop(Loop<Function> loop) {
  if (const int64_t i = ThreadIndex(); i < loop.count) loop.function(i);
}

template <typename... Functions>
Status LoadLoops(const std::variant<Functions...>& /*any*/) {
  return LoadKernels(RunLoop<Functions>...);
}

}  // namespace

Status CudaKernels::LoadIndexKernels() { return LoadLoops(IndexKernel()); }

Status CudaKernels::ForEach(int64_t count, const IndexKernel& kernel, Stream stream) const {
  return std::visit(
      [&]<typename Function>(const Function& function) {
        return LaunchThreads(RunLoop<Function>, count, stream, Loop<Function>{function, count});
      },
      kernel);
}

}  // namespace muster::kernels
