#include "client/cli/commands.h"

namespace muster::cli {

absl::Status Experts(client::Client& client, const Arguments&) {
  return client.GetExperts({}).status();
}

}  // namespace muster::cli
