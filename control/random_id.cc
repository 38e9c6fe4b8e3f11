#include "control/random_id.h"

#include <cstdio>
#include <cstdlib>

#include <absl/strings/escaping.h>
#include <openssl/rand.h>

namespace muster {

std::string RandomId(size_t num_bytes) {
  std::string bytes(num_bytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(num_bytes)) !=
      1) {
    std::fputs("this system has no source of randomness\n", stderr);
    std::abort();
  }
  return absl::BytesToHexString(bytes);
}

}  // namespace muster
