// Answers for scripts: one line each, with zeros present, and null for the unknown and the
// infinite.
#pragma once

#include <string>

#include "client/cli/fields.h"

namespace muster::cli {

std::string ToJson(const v1::GetStatusResponse& status);
std::string ToJson(const v1::ListRanksResponse& ranks);
std::string ToJson(const v1::GetRankResponse& rank);
std::string ToJson(const v1::GetTopologyResponse& topology);
std::string ToJson(const ProfileReport& report);
std::string ToJson(const v1::GetTimingsResponse& timings);
std::string ToJson(const v1::ListStepsResponse& steps);
std::string ToJson(const v1::ListEventsResponse& events);
std::string ToJson(const v1::StopResponse& stopped);

// The same rows as in the JSON, under a heading.
std::string ToCsv(const v1::ListRanksResponse& ranks);
std::string ToCsv(const v1::GetTimingsResponse& timings);
std::string ToCsv(const v1::ListStepsResponse& steps);
std::string ToCsv(const v1::ListEventsResponse& events);

}  // namespace muster::cli
