// Readings of the daemon's answers that the tables and the JSON share.
#pragma once

#include <array>
#include <string>

#include "common/text.h"
#include "control/convert.h"

namespace muster::cli {

// JOB_STATE_RUNNING is "running".
inline std::string LastWord(const std::string& name) {
  return ToLower(name.substr(name.rfind('_') + 1));
}
inline std::string NameOf(v1::JobState state) { return LastWord(v1::JobState_Name(state)); }
inline std::string NameOf(v1::RankState state) { return LastWord(v1::RankState_Name(state)); }
inline std::string NameOf(v1::Verdict verdict) { return LastWord(v1::Verdict_Name(verdict)); }
inline std::string NameOf(v1::EventKind kind) { return LastWord(v1::EventKind_Name(kind)); }
inline absl::Time TimeOf(const v1::Event& event) {
  return absl::FromUnixSeconds(event.time().seconds()) + absl::Nanoseconds(event.time().nanos());
}

// Empty if the record does not say.
inline std::string NameOf(v1::TimeSource clock) {
  constexpr std::string_view kPrefix = "TIME_SOURCE_";
  if (clock == v1::TIME_SOURCE_UNSPECIFIED || !v1::TimeSource_IsValid(clock)) return "";
  return ToLower(v1::TimeSource_Name(clock).substr(kPrefix.size()));
}

// In the order of kAxes.
inline std::array<int, kAxes.size()> ValuesOf(const v1::Coordinates& c) {
  return {c.tp(), c.cp(), c.dp(), c.pp(), c.etp(), c.ep(), c.edp()};
}

inline double Microseconds(const google::protobuf::Duration& duration) {
  return absl::ToDoubleMicroseconds(FromProto(duration));
}
inline double Milliseconds(const google::protobuf::Duration& duration) {
  return absl::ToDoubleMilliseconds(FromProto(duration));
}

// What a `muster profile` command reports.
struct ProfileReport {
  v1::GetProfilingResponse state;
  std::vector<std::string> warnings;
};

}  // namespace muster::cli
