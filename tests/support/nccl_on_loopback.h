// The variables that keep a real NCCL inside this machine.
#pragma once

#include <cstdlib>

#include "common/text.h"

namespace muster::test {

inline void SetDefaults(std::initializer_list<std::pair<const char*, const char*>> variables) {
  for (const auto& [name, value] : variables) setenv(name, value, /*overwrite=*/0);
}

inline void KeepNcclOnLoopback() {
  setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  SetDefaults({{"NCCL_NET", "Socket"},
               {"NCCL_IB_DISABLE", "1"},
               {"NCCL_NET_PLUGIN", "none"},
               {"NCCL_RAS_ENABLE", "0"}});
}

// NCCL refuses two ranks on one GPU of one host. Its kernels must then take turns, so each gets few
// blocks.
inline void PoseAsOwnHost(int rank) {
  setenv("NCCL_HOSTID", StrCat("muster-test-", rank).c_str(), /*overwrite=*/1);
  SetDefaults({{"NCCL_P2P_DISABLE", "1"},
               {"NCCL_SHM_DISABLE", "1"},
               {"NCCL_NVLS_ENABLE", "0"},
               {"NCCL_MNNVL_ENABLE", "0"},
               {"NCCL_MAX_CTAS", "2"}});
}

}  // namespace muster::test
