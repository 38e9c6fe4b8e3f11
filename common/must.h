// For checks, benchmarks and tests, in which any error is the end. libmuster itself never throws.
#pragma once

#include <stdexcept>
#include <string>

namespace muster {

// These take a Status or a Result, Muster's or Abseil's.
template <typename T>
auto StatusOf(const T& outcome) {
  if constexpr (requires { outcome.status(); }) {
    return outcome.status();
  } else {
    return outcome;
  }
}

// Returns the value, if there is one, and throws an error.
template <typename T>
auto Must(T&& outcome) {
  if (!outcome.ok()) throw std::runtime_error(std::string(StatusOf(outcome).message()));
  if constexpr (requires { outcome.status(); }) return *std::forward<T>(outcome);
}

}  // namespace muster
