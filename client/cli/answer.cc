#include "client/cli/answer.h"

#include <unistd.h>

#include <iostream>

#include <absl/time/clock.h>

namespace muster::cli {

absl::Status Print(const absl::StatusOr<std::string>& text) {
  if (!text.ok()) return text.status();
  return std::cout << *text << std::flush ? absl::OkStatus()
                                          : ErrnoError("cannot write the answer");
}

void Warn(const std::string& message) {
  std::cerr << StrCat("muster: warning: ", Printable(message), "\n");
}

absl::Status Show(client::Client& client, const OutputOptions& output,
                  const std::function<absl::StatusOr<std::string>()>& ask) {
  if (!output.watch) return Print(ask());
  const bool table = !output.json && !output.csv;
  const bool redraw = table && isatty(STDOUT_FILENO) == 1;
  while (true) {
    MUSTER_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.GetStatus());
    MUSTER_ASSIGN_OR_RETURN(const std::string text, ask());
    MUSTER_RETURN_IF_ERROR(Print(redraw ? "\033[H\033[J" + text : table ? text + "\n" : text));
    if (status.read_only() || client::HasEnded(status.state())) return absl::OkStatus();
    absl::SleepFor(absl::Seconds(1));
  }
}

}  // namespace muster::cli
