// Between common/'s types and those of Protobuf and Abseil.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <muster/status.h>

#include "common/histogram.h"
#include "common/layout.h"
#include "muster/v1/agent.pb.h"
#include "muster/v1/job.pb.h"

namespace muster {

absl::Status ToAbsl(const Status& status);

template <typename T>
absl::StatusOr<T> ToAbsl(Result<T> result) {
  if (!result.ok()) return ToAbsl(result.status());
  return *std::move(result);
}

// What errno says, after `action`.
absl::Status ErrnoError(std::string_view action);

// Checks a host's name, a location or a key: printable text, of 255 bytes at most.
absl::Status CheckLabel(std::string_view text);

v1::Layout ToProto(const Layout& layout);
LayoutSpec SpecOf(const v1::Layout& layout);
absl::StatusOr<Layout> FromProto(const v1::Layout& layout);

v1::Group ToProto(std::string_view name, const std::vector<int>& ranks);
// A layout and its groups of the given kinds, or by default of the standard ones. No hosts.
absl::StatusOr<v1::GetTopologyResponse> TopologyOf(const Layout& layout,
                                                   std::vector<std::string> kinds);

v1::Histogram ToProto(const Histogram& histogram);
Histogram FromProto(const v1::Histogram& histogram);

google::protobuf::Duration ToProto(absl::Duration duration);
absl::Duration FromProto(const google::protobuf::Duration& duration);

std::string FormatRanks(const google::protobuf::RepeatedField<int>& ranks);
// "rank 3", or "ranks 0-3, 8".
std::string DescribeRanks(absl::Span<const int> ranks);
// "off", or "on, for all_reduce, where pp=1".
std::string DescribeSelection(const v1::Selection& selection);
// "ranks 0-2 for 3, in all_reduce #12 of group dp".
std::string DescribeWait(const v1::Wait& wait);
// "rank 3 (host n2, tp=1 cp=0 dp=1 pp=0 ep=1)".
std::string DescribeRank(const Layout& layout, int rank, std::string_view host, int pid = 0);
// "rank 3 (host n2, pid 4711, tp=1 cp=0 dp=1 pp=0 ep=1) was killed by SIGKILL".
std::string DescribeDeath(const Layout& layout, int rank, std::string_view host,
                          const v1::WorkerStatus& worker);

}  // namespace muster
