// Messages for people, on standard error.
#pragma once

#include <string>

namespace muster {

// Call first. Names the program in every line, and quietens gRPC unless GRPC_VERBOSITY is set.
void InitLogging(const std::string& program);

void LogInfo(const std::string& message);
void LogWarning(const std::string& message);
void LogError(const std::string& message);

}  // namespace muster
