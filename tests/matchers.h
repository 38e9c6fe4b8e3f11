// Checks on a Status or a Result, Muster's or Abseil's.
#pragma once

#include <stdexcept>
#include <string>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace muster::test {

template <typename T>
auto StatusOf(const T& outcome) {
  if constexpr (requires { outcome.status(); }) {
    return outcome.status();
  } else {
    return outcome;
  }
}

// The message of an error, or "OK".
template <typename T>
std::string ErrorOf(const T& outcome) {
  return outcome.ok() ? "OK" : std::string(StatusOf(outcome).message());
}

// Returns the value, if there is one. An error ends the test.
template <typename T>
auto Must(T&& outcome) {
  if (!outcome.ok()) throw std::runtime_error(ErrorOf(outcome));
  if constexpr (requires { outcome.status(); }) return *std::forward<T>(outcome);
}

template <typename... Parts>
auto Mentions(const Parts&... parts) {
  return ::testing::AllOf(::testing::Ne("OK"), ::testing::HasSubstr(parts)...);
}

}  // namespace muster::test
