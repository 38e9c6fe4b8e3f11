// The page: the memory that a worker shares with its agent. It is all that a training step knows of
// the control plane, so no step ever waits for it. It outlives its worker, and starts as zeros.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "common/limits.h"
#include "common/made_groups.h"
#include "common/name.h"
#include "common/pauses.h"
#include "common/what_if.h"
#include "worker/ipc/exception_note.h"
#include "worker/ipc/lock_free.h"

namespace muster {

// Covers this file and the messages on the agent's socket. Raise it with any change to either.
inline constexpr int kPageVersion = 10;

using FailureText = FixedText<512>;

// An index into Page::names. 0 is the empty name.
using NameId = uint16_t;

// What this rank should time. The daemon has already applied the rank filter.
struct Selection {
  uint64_t revision;
  int64_t target_step;   // The first step that it governs, or 0 for as soon as possible.
  int64_t lead_steps;    // As in v1::ScheduledSelection.
  int64_t window_steps;  // 0 for no limit.
  int64_t window_ns;     // 0 for no limit.
  int64_t every;         // Time one step in this many. 0 is as 1.
  uint8_t enabled;
  uint8_t all;
  uint8_t nvtx;
  uint8_t cuda_profiler;
  uint8_t torch_profiler;
  uint16_t num_ops;
  std::array<Name, kMaxSelectedOps> ops;  // Canonical names of ops, or labels.
};

// As v1::Sample.
struct Sample {
  int64_t first_step;
  int64_t num_steps;
  int64_t max_ops;
  int64_t lead_steps;
};

struct EndedSample {
  int64_t first_step;  // As the Sample has it.
  int64_t end_step;    // The first after it.
};

struct AppliedSelection {
  uint64_t revision;
  int64_t step;
  uint64_t num_selected;  // Page::num_selected, when it was applied or its window closed.
  uint8_t window_over;
};

// Which op a note or a timing is about.
struct OpIdentity {
  NameId op;
  NameId label;
  NameId group;
  int32_t group_size;  // 0 for a region that names no group.
};

// Left by every op, selected or not, as it begins.
struct OpNote {
  // Its bytes, put together in registers. Storing the fields and loading them again as words would
  // stall the CPU for longer than all else that an unselected op does.
  [[gnu::always_inline]] std::array<uint64_t, 5> ToWords() const {
    static_assert(std::endian::native == std::endian::little &&
                  offsetof(OpIdentity, group_size) == 8);
    return {identity.op | uint64_t{identity.label} << 16 | uint64_t{identity.group} << 32,
            static_cast<uint32_t>(identity.group_size), static_cast<uint64_t>(step), sequence,
            bytes};
  }

  OpIdentity identity;
  int64_t step;
  uint64_t sequence;  // Counts the ops of its op sequence, from 1. 0 for a region.
  uint64_t bytes;
};

// As in v1::OpSequence.
struct OpSequenceIdentity {
  uint64_t key;
  int32_t size;
  int32_t peer;
  uint8_t is_pair;
  uint8_t is_set_up;
};

// One of an op sequence's ops, in a word.
struct OpMark {
  static constexpr uint64_t kMask = (1 << 24) - 1;

  uint64_t op : 6;  // An Op.
  uint64_t group : 10;
  uint64_t step : 24;
  uint64_t note : 24;  // Its place among all the worker's ops.
};
static_assert(kMaxNames <= 1 << 10);

// A series of ops that several ranks must all issue. However many ops a worker issues elsewhere,
// this keeps where it has got to here.
struct OpSequence {
  OpSequenceIdentity identity;
  std::atomic<uint64_t> num_issued;
  std::array<std::atomic<uint64_t>, 8> latest;  // A ring of OpMarks, by sequence.
  std::array<std::atomic<uint64_t>, 8> shapes;  // Their OpShapes, packed.
  std::atomic<uint32_t> is_aside;               // Its latest op came from a side thread.
  std::atomic<uint64_t> num_completed;          // Plus 1, if Page::completed_as_of holds. Else 0.
};

// As v1::TimeSource, which says what they mean.
enum class TimeSource : uint8_t { kHost = 1, kCudaEvents, kNcclKernel, kIssue };

struct TimingRecord {
  OpIdentity identity;
  int64_t step;
  uint64_t bytes;
  uint64_t duration_ns;
  TimeSource clock;
  uint8_t is_only_sampled;  // It is not selected, and counts nowhere but in the Sample.
  uint8_t is_sampled;
  int64_t begin_ns;      // When the host issued it, by the steady clock.
  uint64_t op_sequence;  // Its key, or 0.
  uint64_t sequence;
};

// As v1::SpanKind, which says what they mean.
enum class SpanKind : uint8_t {
  kStep = 1,
  kPartialStep,
  kCut,
  kData,
  kGc,
  kPhase,
  kCall,
  kStart,
  kWait,
  kBackward,
};

// As an item of v1::Spans.
struct SpanRecord {
  SpanKind kind;
  TimeSource clock;
  uint8_t is_selected;  // It goes with the timings,
  uint8_t is_sampled;   // or with the Sample, or with both.
  int64_t step;
  int64_t begin_ns;
  uint64_t duration_ns;
  uint64_t op_sequence;
  uint64_t sequence;
};

// The phases and snapshots of the step that is under way.
struct OpenPauses {
  Pauses ended;
  int64_t since_ns;  // When `current` began, by the steady clock, or 0 if there is none.
  Pause current;
};

struct RestoredStep {
  int64_t step;  // As v1::WorkerStatus::restored_step.
};

struct StepRecord {
  int64_t step;
  uint64_t duration_ns;
  float loss;
  uint8_t has_loss;
  uint8_t is_only_loss;  // Another record has the step's time.
  uint8_t is_own_loss;   // The observer has found it: it is this rank's, before any reduction.
  uint8_t was_skipped;   // A GradScaler has left the weights as they were.
  Pauses pauses;
  int64_t end_ns;  // By the steady clock.
};

// What the observer has found a worker to be at, between its steps.
struct alignas(8) FoundPhase {
  FixedText<16> name;    // Empty for none.
  uint32_t patience_ms;  // How long it may show no activity there.
};

struct alignas(8) PageLayout {
  static PageLayout From(const LayoutSpec& spec) {
    return {spec.world,
            spec.tp,
            spec.cp,
            spec.pp,
            spec.ep,
            spec.etp.value_or(spec.tp),
            FixedText<32>::From(spec.order)};
  }
  LayoutSpec spec() const { return {world, tp, cp, pp, ep, etp, std::string(order.view())}; }

  int32_t world;
  int32_t tp;
  int32_t cp;
  int32_t pp;
  int32_t ep;
  int32_t etp;
  FixedText<32> order;
};

// What the daemon has settled for this worker. The selection is on the page before it.
struct Assignment {
  PageLayout layout;
  uint8_t layout_is_open;  // None was declared, so one that the worker finds takes its place.
  uint8_t has_no_layout;   // As in v1::Assignment.
  FixedText<256> address;  // Where other hosts reach this one.
  uint64_t run;            // Stands for the job and its generation.
};

// The GPU that an external worker has turned out to use.
struct alignas(8) GpuRecord {
  int32_t index;
  FixedText<48> uuid;
  FixedText<16> pci_bus_id;
};

// A group that an observed trainer has made.
struct GroupRecord {
  static constexpr size_t kMaxRuns = 64;

  FixedText<16> hint;
  uint32_t num_runs;
  std::array<RankRun, kMaxRuns> runs;
};

// The experts of one layer that a worker counts rows for. Otherwise as v1::ExpertLoad.
struct ExpertLayer {
  // What was dropped, and then each expert's rows.
  size_t num_counters() const { return size_t{1} + num_counted; }

  Name name;
  int32_t num_experts;
  int32_t num_ranks;
  int32_t first_expert;
  int32_t num_counted;
  int32_t spare_experts;
};

// Of one layer's eager dispatches. Only its group's first member counts those of v1::DispatchSums.
template <typename Counter>
struct DispatchCounters {
  Counter rows_after_lending;  // This rank's.

  Counter count;
  Counter loans;
  Counter rows;
  Counter busiest_rows_before;
  Counter busiest_rows_after;
  Counter tried_rows;
  std::array<Counter, kTriedSpareExperts.size()> tried_busiest_rows;
};

// As v1::CallMismatch.
struct MismatchNote {
  using Text = FixedText<1024>;

  int64_t step;  // The worker's, when it was found.
  uint64_t group_key;
  int64_t group_size;
  Name group;
  uint64_t place;
  uint64_t own_digest;
  Text text;
};

struct Page {
  // Written by the agent.
  Mailbox<Assignment> assignment;
  Mailbox<Selection> selection;
  Mailbox<FailureText> failure;  // Why the job cannot go on.
  Mailbox<Sample> sample;
  FixedText<32> secret;  // Whoever knows it may have this rank's snapshots.

  // Written by the worker.
  alignas(64) std::atomic<uint64_t> heartbeat;  // Rises while libmuster is open. Else 0.
  alignas(64) std::atomic<int64_t> step;        // Steps that the host has ended.
  std::atomic<uint64_t> num_selected;           // Each becomes a timing, or is dropped.
  std::atomic<uint64_t> num_dropped;
  // A connection broke, so if this worker fails now, it is not the cause.
  std::atomic<uint32_t> lost_peer;
  Mailbox<MismatchNote> mismatch;
  Mailbox<AppliedSelection> applied;
  std::atomic<uint32_t> observed;     // The observer or the NCCL plugin sees its collectives.
  std::atomic<uint32_t> exit_status;  // Plus 1, once an external worker has called exit.
  Mailbox<PageLayout> found_layout;
  Mailbox<FailureText> layout_misfit;  // Why its groups fit none. Empty once they do.
  Mailbox<GpuRecord> gpu;
  Queue<GroupRecord, 256> groups;
  std::atomic<NameId> phase;  // A long pause that is no stall, or 0.
  Mailbox<FoundPhase> found_phase;
  Mailbox<OpenPauses> open_pauses;
  Mailbox<RestoredStep> restored;
  std::atomic<uint64_t> activity;  // Rises with progress that is neither an op nor a step.
  std::atomic<uint64_t> work;      // Rises with work that may or may not lead to progress.
  Mailbox<EndedSample> ended_sample;
  Mailbox<ExceptionNote> exception;
  // These are as in v1::WorkerStatus and v1::OpSequences.
  std::atomic<uint32_t> has_left;
  std::atomic<uint32_t> is_computing;
  std::atomic<uint32_t> has_unseen_ops;
  std::atomic<uint32_t> is_setting_up;
  std::atomic<uint64_t> num_any_source;
  // Ops from threads that take no part in the steps. They are not among the notes.
  std::atomic<uint64_t> num_ops_aside;
  // num_notes, when the main thread was found inside a collective. 0 once it is not.
  std::atomic<uint64_t> in_op_as_of;
  // num_notes, when the op sequences' num_completed were last read.
  std::atomic<uint64_t> completed_as_of;

  std::atomic<uint32_t> num_op_sequences;  // Identities below this never change.
  std::array<OpSequence, kMaxOpSequences> op_sequences;

  std::atomic<uint32_t> num_names;  // Names below this never change.
  std::array<Name, kMaxNames> names;

  alignas(64) std::atomic<uint64_t> num_notes;
  std::array<Mailbox<OpNote>, 256> notes;  // A ring: note n is at n % size.

  Queue<TimingRecord, 16384> timings;
  Queue<SpanRecord, 32768> spans;
  Queue<StepRecord, 4096> steps;

  std::atomic<uint64_t> num_lost_loads;  // Calls whose layer has found no room here.
  std::atomic<uint32_t> num_unnamed_layers;
  std::atomic<uint32_t> num_expert_layers;  // Layers below this never change.
  std::array<ExpertLayer, kMaxExpertLayers> expert_layers;
  std::array<DispatchCounters<std::atomic<uint64_t>>, kMaxExpertLayers> dispatch_counters;
  // Each layer's, in turn. They only grow, and are accessed atomically, by kernels too.
  alignas(64) std::array<uint64_t, kMaxExpertCounters> expert_counters;
};

}  // namespace muster
