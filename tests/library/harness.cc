#include "tests/library/harness.h"

#include <cstring>

#include "kernels/scalar.h"

#ifdef MUSTER_HAS_CUDA
#include <cuda_runtime_api.h>
#endif
#ifdef MUSTER_SIMULATED_GPU
#include "tests/sim/simulator.h"
#endif

namespace muster::test {
namespace {

// All that the tests do to a device themselves.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual int NumDevices() const { return INT32_MAX; }
  virtual Stream NewStream() const { return nullptr; }
  virtual void Destroy(Stream /*stream*/) const {}
  virtual void Copy(void* to, const void* from, size_t bytes, Stream /*stream*/) const {
    std::memcpy(to, from, bytes);
  }
  virtual void Fill(void* to, int byte, size_t bytes, Stream /*stream*/) const {
    std::memset(to, byte, bytes);
  }
  virtual void Call(void (*function)(void*), void* data, Stream /*stream*/) const {
    function(data);
  }
};

#ifdef MUSTER_HAS_CUDA
class CudaBackend final : public Backend {
 public:
  int NumDevices() const override {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
  }
  Stream NewStream() const override {
    cudaStream_t stream = nullptr;
    EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    return stream;
  }
  void Destroy(Stream stream) const override { cudaStreamDestroy(AsCuda(stream)); }
  void Copy(void* to, const void* from, size_t bytes, Stream stream) const override {
    EXPECT_EQ(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, AsCuda(stream)), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(AsCuda(stream)), cudaSuccess);
  }
  void Fill(void* to, int byte, size_t bytes, Stream stream) const override {
    EXPECT_EQ(cudaMemsetAsync(to, byte, bytes, AsCuda(stream)), cudaSuccess);
  }
  void Call(void (*function)(void*), void* data, Stream stream) const override {
    EXPECT_EQ(cudaLaunchHostFunc(AsCuda(stream), function, data), cudaSuccess);
  }

 private:
  static cudaStream_t AsCuda(Stream stream) { return static_cast<cudaStream_t>(stream); }
};
#else
class CudaBackend final : public Backend {
 public:
  int NumDevices() const override { return 0; }
};
#endif

const Backend& BackendFor(DeviceKind device) {
  static const Backend kCpu;
  static const CudaBackend kCuda;
  return device == DeviceKind::kCpu ? kCpu : kCuda;
}

class PoisonAllocator final : public Allocator {
 public:
  explicit PoisonAllocator(Group group) : group_(std::move(group)) {}

  Result<Buffer> Allocate(size_t bytes, Stream stream) override {
    EXPECT_GT(bytes, 0);
    MUSTER_ASSIGN_OR_RETURN(Buffer buffer, group_.allocator().Allocate(bytes, stream));
#ifdef MUSTER_SIMULATED_GPU
    if (group_.device() == DeviceKind::kCuda) return buffer;  // It holds better garbage already.
#endif
    BackendFor(group_.device()).Fill(buffer.get(), 0xFF, bytes, stream);
    return buffer;
  }

 private:
  Group group_;
};

// Says so if the suite leaves the GPU out, which it may never do with the simulator.
TEST(Gpu, IsPresent) {
  const bool present = AvailableDevices().back() == DeviceKind::kCuda;
#ifndef MUSTER_SIMULATED_GPU
  if (!present) GTEST_SKIP() << "this build or this machine has no GPU, so it ran on the CPU alone";
#endif
  EXPECT_TRUE(present);
}

}  // namespace

Rank::Rank(Session opened, Page& page)
    : session(std::make_unique<Session>(std::move(opened))),
      world(Must(session->GetGroup("world"))),
      rank(world.rank()),
      page(page),
      allocator_(std::make_unique<PoisonAllocator>(world)) {
  call = {BackendFor(world.device()).NewStream(), allocator_.get()};
}

Rank::~Rank() { BackendFor(world.device()).Destroy(call.stream); }

Tensor Rank::Upload(const std::vector<float>& values, DType dtype, int64_t cols, int offset) {
  if (values.empty()) return {nullptr, dtype, 0, cols};
  std::vector<char> bytes((offset + values.size()) * SizeOf(dtype));
  for (int64_t i = offset; const float value : values) {
    if (IsFloat(dtype)) kernels::StoreFloat(bytes.data(), dtype, i, value);
    if (dtype == DType::kInt32) {
      reinterpret_cast<int32_t*>(bytes.data())[i] = static_cast<int32_t>(value);
    }
    if (dtype == DType::kInt64) {
      reinterpret_cast<int64_t*>(bytes.data())[i] = static_cast<int64_t>(value);
    }
    if (dtype == DType::kBool) bytes[i] = static_cast<char>(value != 0);
    ++i;
  }
  const Buffer whole = UploadBytes(bytes, dtype).buffer;
  return {Buffer(whole, static_cast<char*>(whole.get()) + offset * SizeOf(dtype)), dtype,
          std::ssize(values) / cols, cols};
}

Tensor Rank::UploadBytes(std::span<const char> bytes, DType dtype, int64_t cols) {
  Buffer buffer = Must(world.allocator().Allocate(bytes.size(), call.stream));
  BackendFor(world.device()).Copy(buffer.get(), bytes.data(), bytes.size(), call.stream);
  return {std::move(buffer), dtype, static_cast<int64_t>(bytes.size() / SizeOf(dtype)) / cols,
          cols};
}

std::vector<float> Rank::Read(const TensorView& tensor) const {
  std::vector<char> bytes(tensor.size() * SizeOf(tensor.dtype));
  if (!bytes.empty()) ReadBytes(tensor.data, bytes);
  std::vector<float> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    values[i] = kernels::Elements{bytes.data(), tensor.dtype}.AsFloat(i);
  }
  return values;
}

void Rank::ReadBytes(const void* from, std::span<char> to) const {
  BackendFor(world.device()).Copy(to.data(), from, to.size(), call.stream);
}

void Rank::Sleep(std::chrono::milliseconds duration) const {
  const auto sleep = [](void* data) {
    std::this_thread::sleep_for(
        *std::unique_ptr<decltype(duration)>(static_cast<decltype(duration)*>(data)));
  };
  BackendFor(world.device()).Call(sleep, new auto(duration), call.stream);
}

std::vector<DeviceKind> AvailableDevices() {
  if (BackendFor(DeviceKind::kCuda).NumDevices() == 0) return {DeviceKind::kCpu};
  return {DeviceKind::kCpu, DeviceKind::kCuda};
}

std::string NameOfDevice(const ::testing::TestParamInfo<DeviceKind>& info) {
#ifdef MUSTER_SIMULATED_GPU
  if (info.param == DeviceKind::kCuda) return "simulated_gpu";
#endif
  return info.param == DeviceKind::kCpu ? "cpu" : "gpu";
}

void RunRanks(DeviceKind device, const LayoutSpec& layout, const std::function<void(Rank&)>& body) {
  if (BackendFor(device).NumDevices() < layout.world) {
    GTEST_SKIP() << "needs " << layout.world << " GPUs";
  }
  setenv("MUSTER_OP_TIMEOUT", "40",
         /*overwrite=*/0);  // For the ranks that a failed one leaves waiting.
  // NCCL would let ranks in one process reach into each other's memory pools, which are private.
  setenv("NCCL_P2P_DIRECT_DISABLE", "1", /*overwrite=*/1);
  const FakeAgent agent(layout, device);
  InThreads(layout.world, [&](int index) {
    Rank rank(Must(Session::Init({.agent = agent.ContactFor(index)})), agent.page(index));
    body(rank);
  });
#ifdef MUSTER_SIMULATED_GPU
  EXPECT_EQ(sim::LiveAllocations(), 0);
#endif
}

void InThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads(count);
  for (int index = 0; index < count; ++index) {
    threads[index] = std::jthread([&, index] {
      SCOPED_TRACE("rank " + std::to_string(index));
      try {
        body(index);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

void Await(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("waited in vain");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace muster::test
