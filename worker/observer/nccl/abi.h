// Version 5 of NCCL's profiler ABI, as far as Muster uses it. No package of NCCL has its headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace muster::internal::nccl {

// An event's type, and its bit in the mask. A bit also brings the events that its own lie inside.
enum EventType : int {
  kGroup = 1,
  kColl = 2,
  kP2p = 4,
  kProxyOp = 8,
  kKernelCh = 64,
  kGroupApi = 256,
  kCollApi = 512,
  kP2pApi = 1024,
  kKernelLaunch = 2048,
};

inline constexpr int kKernelChStop = 22;  // A state, whose argument is the GPU's time.

struct Event {
  struct GroupApi {
    bool graph_captured;
  };
  struct CollApi {
    const char* func;
    size_t count;
    const char* datatype;
    int root;
    void* stream;
    bool graph_captured;
  };
  struct P2pApi {
    const char* func;
    size_t count;
    const char* datatype;
    void* stream;
    bool graph_captured;
  };
  struct Coll {
    uint64_t sequence;
    const char* func;
    const void* send_buffer;
    void* receive_buffer;
    size_t count;
    int root;
    const char* datatype;
    uint8_t num_channels;
    uint8_t num_warps;
    const char* algorithm;
    const char* protocol;
    void* parent_group;
  };
  struct P2p {
    const char* func;
    void* buffer;
    const char* datatype;
    size_t count;
    int peer;
    uint8_t num_channels;
  };
  struct KernelCh {
    uint8_t channel;
    uint64_t gpu_ns;
  };
  struct KernelLaunch {
    void* stream;
  };

  uint64_t type;
  void* parent;
  int rank;  // Set for Coll and P2p only.
  union {
    GroupApi group_api;
    CollApi coll_api;
    P2pApi p2p_api;
    Coll coll;
    P2p p2p;
    KernelCh kernel_ch;
    KernelLaunch kernel_launch;
  };
};

static_assert(sizeof(Event) == 112 && offsetof(Event, coll_api.func) == 24 &&
              offsetof(Event, coll_api.graph_captured) == 64 &&
              offsetof(Event, p2p_api.graph_captured) == 56 &&
              offsetof(Event, coll.num_channels) == 80 && offsetof(Event, p2p.peer) == 56 &&
              offsetof(Event, p2p.num_channels) == 60 && offsetof(Event, kernel_ch.gpu_ns) == 32);

// Each function returns an ncclResult_t.
struct Profiler {
  const char* name;
  int (*init)(void** context, uint64_t id, int* mask, const char* name, int num_nodes,
              int num_ranks, int rank, void* log);
  int (*start_event)(void* context, void** handle, const Event* event);
  int (*stop_event)(void* handle);
  int (*record_state)(void* handle, int state, const uint64_t* argument);
  int (*finalize)(void* context);
};

static_assert(sizeof(Profiler) == 48);

}  // namespace muster::internal::nccl
