// Stands in for libcuda.so.1 as far as muster-worker asks it about GPUs. FAKE_GPUS lists them as
// digits, and FAKE_CUDA_ERROR makes it fail.
#include <cstdlib>
#include <cstring>

namespace {

const char* Gpus() {
  const char* digits = std::getenv("FAKE_GPUS");
  return digits != nullptr ? digits : "";
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuInit(unsigned /*flags*/) {
  if (std::getenv("FAKE_CUDA_ERROR") != nullptr) return 803;
  return *Gpus() == '\0' ? 100 : 0;
}

int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(std::strlen(Gpus()));
  return 0;
}

int cuDeviceGet(int* handle, int index) {
  *handle = Gpus()[index] - '0';
  return 0;
}

int cuDeviceGetUuid_v2(unsigned char* uuid, int handle) {
  for (int i = 0; i < 16; ++i) uuid[i] = static_cast<unsigned char>(16 * i + handle);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int handle) {
  constexpr int kPciBus = 33;
  *value = attribute == kPciBus ? 0x3A + handle : 0;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
