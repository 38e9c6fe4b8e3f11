#include "control/log.h"

#include <grpc/support/log.h>

#include <cstdlib>

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "common/text.h"

namespace muster {

void InitLogging(const std::string& program) {
  spdlog::set_default_logger(spdlog::stderr_color_mt(program));
  spdlog::set_pattern("%T %n %^%l%$: %v");
  // What gRPC logs, it also returns as a status, and Muster says that in its own words.
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
}

void LogInfo(const std::string& message) { spdlog::info(Printable(message)); }
void LogWarning(const std::string& message) { spdlog::warn(Printable(message)); }
void LogError(const std::string& message) { spdlog::error(Printable(message)); }

}  // namespace muster
