// Which release this is.
#pragma once

#include <string_view>

namespace muster {

// As in "0.1.0". Releases work together for as long as they speak one v1::Protocol.
std::string_view Version();

}  // namespace muster
