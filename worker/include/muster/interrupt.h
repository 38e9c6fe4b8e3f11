// Lets a program end libmuster's waits early, as for Ctrl-C.
#pragma once

#include <muster/types.h>

namespace muster {

// A thread that has to wait for other ranks or for the device calls `check` about ten times a
// second. If that returns true, the call fails with kCancelled, and its group is aborted, since
// the other members are half-way through it. One for the process; null for none.
MUSTER_EXPORT void SetInterruptCheck(bool (*check)());

}  // namespace muster
