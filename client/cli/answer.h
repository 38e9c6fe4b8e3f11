// Printing an answer in the form that the user asked for.
#pragma once

#include <functional>

#include "client/cli/json.h"
#include "client/cli/text.h"
#include "client/client.h"

namespace muster::cli {

struct OutputOptions {
  bool json = false;
  bool csv = false;
  bool watch = false;
};

template <typename Response>
absl::StatusOr<std::string> Format(const absl::StatusOr<Response>& response,
                                   const OutputOptions& output) {
  if (!response.ok()) return response.status();
  if constexpr (requires { ToCsv(*response); }) {
    if (output.csv) return ToCsv(*response);
  }
  return output.json ? ToJson(*response) : ToText(*response);
}

// Fails if standard output cannot take it.
absl::Status Print(const absl::StatusOr<std::string>& text);
// On standard error, so that it never gets into the JSON.
void Warn(const std::string& message);

// Prints what `ask` returns: once, or under --watch every second for as long as the job runs.
absl::Status Show(client::Client& client, const OutputOptions& output,
                  const std::function<absl::StatusOr<std::string>()>& ask);

}  // namespace muster::cli
