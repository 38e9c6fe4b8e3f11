// String helpers for code that may not depend on Abseil.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace muster {

template <typename... Pieces>
std::string StrCat(const Pieces&... pieces) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << pieces);
  return std::move(out).str();
}

std::string ToLower(std::string_view text);
std::string_view Trim(std::string_view text);

// Splits at any of `separators`, trims the items and leaves out empty ones.
std::vector<std::string> SplitList(std::string_view text, std::string_view separators = ", \t");

// The whole of `text` as a decimal integer.
std::optional<int64_t> ParseInt(std::string_view text);

// An environment variable. Empty if it is not set.
std::string Variable(const char* name);

// Orders runs of digits by their value, so that n2 comes before n10.
bool NaturalLess(std::string_view a, std::string_view b);

// Ascending ranks as "0-3, 8". After `max_runs` runs, the rest are only counted.
std::string FormatRanks(std::span<const int> ranks, int max_runs = 8);

// Replaces control characters and bytes that are not UTF-8 with '?'.
std::string Printable(std::string_view text);

// "1 rank", "2 ranks".
std::string Plural(int64_t count, std::string_view noun);

}  // namespace muster
