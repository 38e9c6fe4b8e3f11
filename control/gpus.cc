#include "control/gpus.h"

#include <dlfcn.h>

#include <array>

#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>

#include <muster/status.h>

#include "common/text.h"

namespace muster {
namespace {

// From the driver API, whose numbers never change.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;
constexpr int kPciBusAttribute = 33;
constexpr int kPciDeviceAttribute = 34;
constexpr int kPciDomainAttribute = 50;

class Driver {
 public:
  explicit Driver(void* library) : library_(library) {}

  // Returns a CUresult, or -1 if the driver lacks the function.
  template <typename... Args>
  int Try(const char* name, Args... args) const {
    auto* function = reinterpret_cast<int (*)(Args...)>(dlsym(library_, name));
    return function != nullptr ? function(args...) : -1;
  }

  template <typename... Args>
  absl::Status Call(const char* name, Args... args) const {
    const int result = Try(name, args...);
    if (result == 0) return absl::OkStatus();
    return absl::InternalError(StrCat("the CUDA driver failed in ", name, " with error ", result,
                                      "; --device cpu does without it"));
  }

 private:
  void* library_;
};

absl::StatusOr<v1::Device> Describe(const Driver& driver, int index) {
  int handle = 0;
  int domain = 0;
  int bus = 0;
  int slot = 0;
  std::array<char, 16> uuid = {};
  MUSTER_RETURN_IF_ERROR(driver.Call("cuDeviceGet", &handle, index));
  MUSTER_RETURN_IF_ERROR(driver.Call("cuDeviceGetUuid_v2", uuid.data(), handle));
  MUSTER_RETURN_IF_ERROR(driver.Call("cuDeviceGetAttribute", &domain, kPciDomainAttribute, handle));
  MUSTER_RETURN_IF_ERROR(driver.Call("cuDeviceGetAttribute", &bus, kPciBusAttribute, handle));
  MUSTER_RETURN_IF_ERROR(driver.Call("cuDeviceGetAttribute", &slot, kPciDeviceAttribute, handle));

  std::string digits = absl::BytesToHexString({uuid.data(), uuid.size()});
  for (const size_t position : {20, 16, 12, 8}) digits.insert(position, "-");
  v1::Device device;
  device.set_name(StrCat("cuda:", index));
  device.set_gpu_uuid("GPU-" + digits);
  device.set_pci_bus_id(absl::StrFormat("%08X:%02X:%02X.0", domain, bus, slot));
  return device;
}

}  // namespace

absl::StatusOr<std::vector<v1::Device>> VisibleGpus() {
  std::vector<v1::Device> gpus;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return gpus;
  const Driver driver(library);
  if (const int result = driver.Try("cuInit", 0U); result == kStubLibrary || result == kNoDevice) {
    return gpus;
  }
  MUSTER_RETURN_IF_ERROR(driver.Call("cuInit", 0U));
  int count = 0;
  MUSTER_RETURN_IF_ERROR(driver.Call("cuDeviceGetCount", &count));
  for (int index = 0; index < count; ++index) {
    MUSTER_ASSIGN_OR_RETURN(gpus.emplace_back(), Describe(driver, index));
  }
  return gpus;
}

}  // namespace muster
