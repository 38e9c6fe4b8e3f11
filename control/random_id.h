#pragma once

#include <string>

namespace muster {

// Hexadecimal digits for `num_bytes` of secure randomness.
std::string RandomId(size_t num_bytes);

}  // namespace muster
