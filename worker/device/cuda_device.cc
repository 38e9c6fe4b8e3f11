#include <cmath>
#include <map>
#include <mutex>

#include <cuda_runtime_api.h>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/cuda_status.h"
#include "worker/device/device.h"

namespace muster::internal {
namespace {

cudaStream_t AsCuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(cudaEvent_t event) : event_(event, cudaEventDestroy) {}

  Status Record(Stream stream) override {
    return CudaStatus(cudaEventRecord(event_.get(), AsCuda(stream)), "record an event");
  }

  Result<bool> IsDone() override {
    const cudaError_t state = cudaEventQuery(event_.get());
    if (state == cudaErrorNotReady) return false;
    MUSTER_RETURN_IF_ERROR(CudaStatus(state, "finish a stream's work"));
    return true;
  }

  Result<uint64_t> NanosecondsSince(const Event& start) override {
    cudaEvent_t first = static_cast<const CudaEvent&>(start).event_.get();
    float milliseconds = 0;
    MUSTER_RETURN_IF_ERROR(
        CudaStatus(cudaEventElapsedTime(&milliseconds, first, event_.get()), "time an op"));
    return static_cast<uint64_t>(std::llround(std::max(milliseconds, 0.0F) * 1e6));
  }

 private:
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, cudaMemPool_t pool) : index_(index), pool_(pool, cudaMemPoolDestroy) {}

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  Status MakeCurrent() override { return CudaStatus(cudaSetDevice(index_), "select its GPU"); }
  const kernels::Kernels& kernels() const override { return kernels_; }

  std::shared_ptr<Communicator> NewCommunicator(const Membership& membership) override {
    return NewNcclCommunicator(membership, index_);
  }

  Result<std::unique_ptr<Event>> NewEvent(EventKind kind) override {
    const unsigned flags = kind == EventKind::kTimed ? cudaEventDefault : cudaEventDisableTiming;
    cudaEvent_t event = nullptr;
    MUSTER_RETURN_IF_ERROR(MakeCurrent());
    MUSTER_RETURN_IF_ERROR(CudaStatus(cudaEventCreateWithFlags(&event, flags), "make an event"));
    return std::unique_ptr<Event>(std::make_unique<CudaEvent>(event));
  }

  Result<Buffer> Allocate(size_t bytes, Stream stream) override {
    void* memory = nullptr;
    MUSTER_RETURN_IF_ERROR(MakeCurrent());
    const cudaError_t error = cudaMallocFromPoolAsync(&memory, bytes, pool_.get(), AsCuda(stream));
    if (error != cudaSuccess) return CudaStatus(error, StrCat("allocate ", bytes, " bytes"));
    return Buffer(memory, [index = index_, stream](void* released) {
      cudaSetDevice(index);  // Any thread may drop the last copy, and a null stream is per device.
      cudaFreeAsync(released, AsCuda(stream));
    });
  }

  // Freeing pinned memory waits for the whole GPU, so it is kept, to be given out again.
  Result<Buffer> AllocatePinned(size_t bytes) override {
    const std::lock_guard lock(pinned_mutex_);
    for (auto kept = pinned_.lower_bound(bytes); kept != pinned_.end(); ++kept) {
      if (kept->second.use_count() == 1) return kept->second;
    }
    void* memory = nullptr;
    MUSTER_RETURN_IF_ERROR(CudaStatus(cudaMallocHost(&memory, bytes), "allocate pinned memory"));
    return pinned_.emplace(bytes, Buffer(memory, cudaFreeHost))->second;
  }

  Status Copy(void* to, const void* from, size_t bytes, Stream stream) override {
    if (bytes == 0) return {};
    return CudaStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, AsCuda(stream)), "copy");
  }

  Status Fill(void* to, int byte, size_t bytes, Stream stream) override {
    if (bytes == 0) return {};
    return CudaStatus(cudaMemsetAsync(to, byte, bytes, AsCuda(stream)), "fill memory");
  }

 private:
  int index_;
  // CUDA keeps a destroyed pool until its last allocation is freed, so buffers may outlive this.
  std::unique_ptr<CUmemPoolHandle_st, decltype(&cudaMemPoolDestroy)> pool_;
  kernels::CudaKernels kernels_;
  std::mutex pinned_mutex_;
  std::multimap<size_t, Buffer> pinned_;  // By size.
};

}  // namespace

Result<std::unique_ptr<Device>> OpenCudaDevice(int index) {
  MUSTER_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(index), StrCat("open GPU ", index)));
  MUSTER_RETURN_IF_ERROR(kernels::CudaKernels::Load());

  // The device's default pool gives its memory back at every synchronisation, and its settings
  // belong to the trainer. This one keeps what it has.
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = index;
  cudaMemPool_t pool = nullptr;
  MUSTER_RETURN_IF_ERROR(CudaStatus(cudaMemPoolCreate(&pool, &properties), "make a memory pool"));
  std::unique_ptr<Device> device = std::make_unique<CudaDevice>(index, pool);
  uint64_t keep_bytes = UINT64_MAX;
  MUSTER_RETURN_IF_ERROR(
      CudaStatus(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_bytes),
                 "configure its memory pool"));
  return device;
}

}  // namespace muster::internal
