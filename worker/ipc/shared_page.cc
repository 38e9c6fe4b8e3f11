#include "worker/ipc/shared_page.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "common/errors.h"

namespace muster::ipc {

Result<SharedPage> SharedPage::Create() {
  UniqueFd memory(memfd_create("muster-page", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memory.valid() || ftruncate(memory.get(), sizeof(Page)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return SystemError("cannot make a worker's page");
  }
  return Map(std::move(memory));
}

Result<SharedPage> SharedPage::Map(UniqueFd descriptor) {
  void* page = mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor.get(), 0);
  if (page == MAP_FAILED) return SystemError("cannot map a worker's page");
  return SharedPage(std::move(descriptor), static_cast<Page*>(page));
}

void SharedPage::Unmap::operator()(Page* page) const { munmap(page, sizeof(Page)); }

}  // namespace muster::ipc
