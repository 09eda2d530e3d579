// Reading environment variables.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace ckpt {

/// An integer and the name of the variable that it was read from.
struct EnvInt {
  int value = 0;
  std::string source;

  /// Returns text such as "WORLD_SIZE=8".
  [[nodiscard]] std::string to_string() const { return source + "=" + std::to_string(value); }
};

using OptionalEnvInt = std::optional<EnvInt>;

/// Returns an empty string if the variable is not set.
std::string get_env_string(const char* name);

/// Returns nullopt if the variable is unset or empty. Throws kInvalid unless it is an integer >= 0.
OptionalEnvInt get_env_int(const char* name);

/// Returns `fallback` if the variable is unset or empty. Throws kInvalid unless it is a number > 0.
std::chrono::duration<double> get_env_seconds(const char* name, double fallback);

}  // namespace ckpt
