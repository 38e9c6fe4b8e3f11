// Answers for people.
#pragma once

#include <string>

#include "client/cli/fields.h"

namespace muster::cli {

std::string ToText(const v1::GetStatusResponse& status);
std::string ToText(const v1::ListRanksResponse& ranks);
std::string ToText(const v1::GetRankResponse& rank);
std::string ToText(const v1::GetTopologyResponse& topology);
std::string ToText(const ProfileReport& report);
std::string ToText(const v1::GetTimingsResponse& timings);
std::string ToText(const v1::ListStepsResponse& steps);
std::string ToText(const v1::ListEventsResponse& events);
std::string ToText(const v1::StopResponse& stopped);

// A line with its heading.
std::string Field(std::string_view name, const std::string& value);
std::string FormatBytes(uint64_t bytes);
std::string FormatTime(const google::protobuf::Duration& duration);

}  // namespace muster::cli
