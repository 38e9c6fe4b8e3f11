// The verdict on a dispatch's routing. Eager mode reaches it on the host and static mode on the
// device. Both read every rank's counts, so all members of a group reach the same one.
#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/offsets.h"

namespace muster::kernels {

struct Fault {
  enum Kind : int32_t { kNone, kMismatch, kRepeatedId, kBadId, kOverflow };

  Kind kind;
  Arguments culprit;
  Arguments first;  // The group's first member's.
  int64_t num_rows;
  int32_t capacity;
  int32_t num_experts;
};

struct Judge {
  MUSTER_HOST_DEVICE Fault::Kind KindOf(int32_t rank) const {
    const Arguments& own = counts.header(rank).arguments;
    const Arguments& first = counts.header(0).arguments;
    if (own.hidden != first.hidden || own.top_k != first.top_k || own.dtype != first.dtype) {
      return Fault::kMismatch;
    }
    if (own.flawed[kRepeated].count > 0) return Fault::kRepeatedId;
    if (may_drop) return Fault::kNone;
    if (own.flawed[kOutOfRange].count > 0) return Fault::kBadId;
    return demands[rank].num_rows > capacity ? Fault::kOverflow : Fault::kNone;
  }

  // The lowest rank with the gravest kind of fault, or -1.
  MUSTER_HOST_DEVICE int32_t Culprit() const {
    int32_t culprit = -1;
    for (int32_t rank = 0; rank < placement.num_ranks; ++rank) {
      const Fault::Kind kind = KindOf(rank);
      if (kind != Fault::kNone && (culprit < 0 || kind < KindOf(culprit))) culprit = rank;
    }
    return culprit;
  }

  MUSTER_HOST_DEVICE void Record(int32_t culprit, Fault& fault) const {
    fault.kind = KindOf(culprit);
    fault.culprit = counts.header(culprit).arguments;
    fault.first = counts.header(0).arguments;
    fault.num_rows = demands[culprit].num_rows;
    fault.capacity = capacity;
    fault.num_experts = placement.num_experts;
  }

  Placement placement;
  CountTable counts;
  Demand* demands;  // [R], from PlaceBins.
  int32_t capacity;
  bool may_drop;  // Whether bad ids and rows past the capacity are in order.
};

struct LayerName {
  char text[64];
};

// In pinned memory. The device fills it in and raises it, and the host reads it and lowers it.
struct FaultFlag {
  int32_t raised;
  Fault fault;
  LayerName layer;
};

struct FaultFlags {
  FaultFlag fatal;  // For a mismatch, which nothing else may hide.
  FaultFlag passing;
};

// What a static dispatch treated as id -1.
struct Dropped {
  int64_t num_overflowed;  // Rows that had no room on this rank.
  int64_t num_bad_ids;     // Among this rank's ids.
};

// Counts what was dropped, and raises the flag if that is a fault and none is waiting there.
// It touches the flag only then.
struct ReportFaults {
  MUSTER_HOST_DEVICE void operator()() const {
    const int32_t rank = judge.placement.rank;
    const FlawedSlots* flawed = judge.counts.header(rank).arguments.flawed;
    *dropped = {judge.demands[rank].num_overflowed,
                int64_t{flawed[kOutOfRange].count} + flawed[kRepeated].count};

    const int32_t culprit = judge.Culprit();
    if (culprit < 0) return;
    FaultFlag& flag = judge.KindOf(culprit) == Fault::kMismatch ? flags->fatal : flags->passing;
    volatile int32_t& raised = flag.raised;
    if (raised != 0) return;
    judge.Record(culprit, flag.fault);
    flag.layer = layer;
#ifdef __CUDA_ARCH__
    __threadfence_system();
#else
    std::atomic_thread_fence(std::memory_order_release);
#endif
    raised = 1;
  }

  Judge judge;
  LayerName layer;
  Dropped* dropped;  // Out
  FaultFlags* flags;
};

}  // namespace muster::kernels
