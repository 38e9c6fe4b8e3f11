// NCCL's profiler plugin. Alone it is the source of a job's ops. Beside the hooks in PyTorch it
// only adds device times to theirs.
#pragma once

#include <muster/types.h>

#include "worker/observer/nccl/abi.h"

namespace muster::internal::nccl {

// The op that the hooks are timing on this thread, as a DeviceTimes::Token.
inline thread_local uint64_t op_in_hand = 0;

// The members of Profiler. They always succeed, and only Init may wait.
MUSTER_EXPORT int Init(void** context, uint64_t id, int* mask, const char* name, int num_nodes,
                       int num_ranks, int rank, void* log);
MUSTER_EXPORT int StartEvent(void* context, void** handle, const Event* event);
MUSTER_EXPORT int StopEvent(void* handle);
MUSTER_EXPORT int RecordState(void* handle, int state, const uint64_t* argument);
MUSTER_EXPORT int Finalize(void* context);

}  // namespace muster::internal::nccl
