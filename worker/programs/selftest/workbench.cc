#include "worker/programs/selftest/workbench.h"

#include <cmath>
#include <cstring>
#include <iomanip>

#include "common/must.h"
#include "common/text.h"
#include "kernels/base/scalar.h"

#ifdef MUSTER_HAS_CUDA
#include "kernels/cuda/cuda_status.h"
// Makes a CUDA call if the group is on a GPU, and says whether it is.
#define MUSTER_ON_GPU(group, call) \
  ((group).device() == DeviceKind::kCuda && (Must(CudaStatus((call), "run " #call)), true))
#else
#define MUSTER_ON_GPU(group, call) ((group).device() == DeviceKind::kCuda)
#endif

namespace muster::selftest {
namespace {

void Fill(const Group& group, void* to, int byte, size_t bytes, [[maybe_unused]] Stream stream) {
  if (!MUSTER_ON_GPU(group, cudaMemsetAsync(to, byte, bytes, AsCuda(stream)))) {
    std::memset(to, byte, bytes);
  }
}

class PoisonAllocator final : public Allocator {
 public:
  PoisonAllocator(Group group, const std::optional<uint8_t>& garbage)
      : group_(std::move(group)), garbage_(garbage) {}

  Result<Buffer> Allocate(size_t bytes, Stream stream) override {
    if (bytes == 0) return Status(StatusCode::kInternal, "the allocator was asked for 0 bytes");
    MUSTER_ASSIGN_OR_RETURN(Buffer buffer, group_.allocator().Allocate(bytes, stream));
#ifdef MUSTER_SIMULATED_GPU
    if (group_.device() == DeviceKind::kCuda && !garbage_) return buffer;  // It has NaNs already.
#endif
    Fill(group_, buffer.get(), garbage_.value_or(0xFF), bytes, stream);
    return buffer;
  }

 private:
  Group group_;
  const std::optional<uint8_t>& garbage_;
};

void Store(void* data, DType dtype, int64_t i, float value) {
  if (IsFloat(dtype)) kernels::StoreFloat(data, dtype, i, value);
  if (dtype == DType::kInt32) static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
  if (dtype == DType::kInt64) static_cast<int64_t*>(data)[i] = static_cast<int64_t>(value);
  if (dtype == DType::kBool) static_cast<bool*>(data)[i] = value != 0;
  if (dtype == DType::kFloat8E4M3) {
    static_cast<kernels::Float8*>(data)[i] = kernels::Float8::From(value);
  }
}

}  // namespace

Workbench::Workbench(Group group)
    : group_(std::move(group)), allocator_(std::make_unique<PoisonAllocator>(group_, garbage)) {
  call.allocator = allocator_.get();
  std::ignore =
      MUSTER_ON_GPU(group_, cudaStreamCreateWithFlags(reinterpret_cast<cudaStream_t*>(&call.stream),
                                                      cudaStreamNonBlocking));
}

Workbench::~Workbench() {
#ifdef MUSTER_HAS_CUDA
  if (call.stream != nullptr) cudaStreamDestroy(AsCuda(call.stream));
#endif
}

Tensor Workbench::Upload(const Floats& values, DType dtype, int64_t cols, int offset) const {
  if (values.empty()) return {nullptr, dtype, 0, cols};
  const Buffer whole =
      Must(group_.allocator().Allocate((offset + values.size()) * SizeOf(dtype), call.stream));
  Tensor tensor = {Buffer(whole, static_cast<char*>(whole.get()) + offset * SizeOf(dtype)), dtype,
                   std::ssize(values) / cols, cols};
  Overwrite(tensor, values);
  return tensor;
}

void Workbench::Overwrite(const Tensor& tensor, const Floats& values) const {
  std::vector<char> bytes(tensor.size() * SizeOf(tensor.dtype));
  for (int64_t i = 0; i < tensor.size(); ++i) Store(bytes.data(), tensor.dtype, i, values.at(i));
  Copy(tensor.data(), bytes.data(), bytes.size());
}

Tensor Workbench::Zeros(DType dtype, int64_t rows, int64_t cols) const {
  const size_t bytes = rows * cols * SizeOf(dtype);
  Tensor zeros = {Must(group_.allocator().Allocate(bytes, call.stream)), dtype, rows, cols};
  Fill(group_, zeros.data(), 0, bytes, call.stream);
  return zeros;
}

void Workbench::Finish() const {
  std::ignore = MUSTER_ON_GPU(group_, cudaStreamSynchronize(AsCuda(call.stream)));
}

Floats Workbench::Read(const TensorView& tensor) const {
  std::vector<char> bytes(tensor.size() * SizeOf(tensor.dtype));
  Copy(bytes.data(), tensor.data, bytes.size());
  const kernels::Elements elements = {bytes.data(), tensor.dtype};
  const bool integers = tensor.dtype == DType::kInt32 || tensor.dtype == DType::kInt64;
  Floats values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    values[i] = integers ? static_cast<float>(elements.AsInt(i)) : elements.AsFloat(i);
  }
  return values;
}

void Workbench::Expect(std::string_view name, const Tensor& got, DType dtype, int64_t cols,
                       const Floats& wanted, float tolerance) {
  if (got.dtype != dtype || got.cols != cols || got.size() != std::ssize(wanted) ||
      (got.data() == nullptr) != wanted.empty()) {
    return Complain(StrCat(name, " gave ", NameOf(got.dtype), " [", got.rows, ", ", got.cols,
                           "] at ", got.data(), ", not ", NameOf(dtype), " [",
                           std::ssize(wanted) / cols, ", ", cols, "]"));
  }
  const Floats values = Read(got);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (std::abs(values[i] - wanted[i]) <= tolerance) continue;  // False for a NaN.
    return Complain(StrCat(name, " gave ", std::setprecision(9), values[i], " at [", i / cols, ", ",
                           i % cols, "], not ", wanted[i]));
  }
}

void Workbench::Copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  Finish();
  if (!MUSTER_ON_GPU(group_,
                     cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, AsCuda(call.stream)))) {
    std::memcpy(to, from, bytes);
  }
  Workbench::Finish();
}

}  // namespace muster::selftest
