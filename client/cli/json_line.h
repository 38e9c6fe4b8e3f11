// What every answer in JSON is written with.
#pragma once

#include <string>

#include <nlohmann/json.hpp>

namespace muster::cli {

using Json = nlohmann::ordered_json;  // It writes NaN and infinity as null.

template <typename T>
Json IfKnown(bool known, const T& value) {
  return known ? Json(value) : Json();
}

inline Json UnlessEmpty(const std::string& text) { return IfKnown(!text.empty(), text); }

// In ASCII, since JSON itself would let C1 and bidirectional controls through to a terminal.
inline std::string Line(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace muster::cli
