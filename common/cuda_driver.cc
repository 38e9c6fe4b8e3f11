#include "common/cuda_driver.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdio>

#include "common/errors.h"

namespace muster {
namespace {

// From the driver API, whose numbers never change.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;
constexpr int kPciBusAttribute = 33;
constexpr int kPciDeviceAttribute = 34;
constexpr int kPciDomainAttribute = 50;

}  // namespace

const CudaDriver* CudaDriver::Load() { return Open(0); }
const CudaDriver* CudaDriver::Find() { return Open(RTLD_NOLOAD); }

const CudaDriver* CudaDriver::Open(int flags) {
  static std::atomic<const CudaDriver*> opened;
  if (opened != nullptr) return opened;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | flags);
  if (library == nullptr) return nullptr;
  static const CudaDriver kDriver(library);
  return opened = &kDriver;
}

void* CudaDriver::Symbol(const char* name) const { return dlsym(library_, name); }

template <typename... Args>
Status CudaDriver::Call(const char* name, Args... args) const {
  const int result = Try(name, args...);
  if (result == 0) return {};
  const char* words = nullptr;
  Try("cuGetErrorString", result, &words);
  return Error(StatusCode::kInternal, "the CUDA driver failed in ", name, " with error ", result,
               words != nullptr ? StrCat(" (", words, ")") : "");
}

bool CudaDriver::IsStub() const { return Try("cuInit", 0U) == kStubLibrary; }

Result<int> CudaDriver::CountGpus() const {
  int count = 0;
  if (IsStub() || Try("cuInit", 0U) == kNoDevice) return 0;
  MUSTER_RETURN_IF_ERROR(Call("cuInit", 0U));
  MUSTER_RETURN_IF_ERROR(Call("cuDeviceGetCount", &count));
  return count;
}

Result<Gpu> CudaDriver::Describe(int index) const {
  int handle = 0;
  int domain = 0;
  int bus = 0;
  int slot = 0;
  std::array<unsigned char, 16> uuid = {};
  MUSTER_RETURN_IF_ERROR(Call("cuDeviceGet", &handle, index));
  MUSTER_RETURN_IF_ERROR(Call("cuDeviceGetUuid_v2", uuid.data(), handle));
  MUSTER_RETURN_IF_ERROR(Call("cuDeviceGetAttribute", &domain, kPciDomainAttribute, handle));
  MUSTER_RETURN_IF_ERROR(Call("cuDeviceGetAttribute", &bus, kPciBusAttribute, handle));
  MUSTER_RETURN_IF_ERROR(Call("cuDeviceGetAttribute", &slot, kPciDeviceAttribute, handle));

  constexpr char kDigits[] = "0123456789abcdef";
  std::string digits;
  for (const unsigned char byte : uuid) digits += {kDigits[byte / 16], kDigits[byte % 16]};
  for (const size_t position : {20, 16, 12, 8}) digits.insert(position, "-");
  char bus_id[32];
  std::snprintf(bus_id, sizeof(bus_id), "%08X:%02X:%02X.0", domain, bus, slot);
  return Gpu{index, "GPU-" + digits, bus_id};
}

Result<int> CudaDriver::CurrentGpu() const {
  int index = 0;
  MUSTER_RETURN_IF_ERROR(Call("cuCtxGetDevice", &index));
  return index;
}

}  // namespace muster
