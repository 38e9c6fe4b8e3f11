#include "worker/comm/nccl_api.h"

#include <dlfcn.h>

#include "common/errors.h"
#include "worker/comm/nccl_environment.h"

namespace muster::internal {
namespace {

Result<NcclApi> Open() {
  // The loader matches this name against the libraries already loaded before it searches.
  void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    if (const auto file = FindNcclElsewhere())
      library = dlopen(file->c_str(), RTLD_NOW | RTLD_LOCAL);
  }
  if (library == nullptr) {
    return FailedPrecondition("cannot load NCCL; install PyTorch or PyPI's NCCL for the python3 ",
                              "on PATH, or set NCCL_HOME or LD_LIBRARY_PATH: ", dlerror());
  }
  NcclApi api;
#define MUSTER_RESOLVE(name)                                              \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, #name)); \
  if (api.name == nullptr) return FailedPrecondition("this NCCL is too old to have " #name);
  MUSTER_NCCL_FUNCTIONS(MUSTER_RESOLVE)
#undef MUSTER_RESOLVE
  api.ncclGroupSimulateEnd =
      reinterpret_cast<decltype(api.ncclGroupSimulateEnd)>(dlsym(library, "ncclGroupSimulateEnd"));
  return api;
}

}  // namespace

const Result<NcclApi>& NcclApi::Load() {
  static const Result<NcclApi> kApi = Open();
  return kApi;
}

}  // namespace muster::internal
