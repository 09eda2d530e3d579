#pragma once

#include <fstream>
#include <iterator>
#include <string>

#include "ckpt/base/error.h"
#include "ckpt/checkpoint/save.h"
#include "ckpt/formats/convert.h"
#include "support/helpers.h"

namespace ckpt::test {

/// Matches a callable that throws an Error with `code` whose message contains `substring`.
inline auto throws_error(ErrorCode code, const std::string& substring) {
  using ::testing::ResultOf;
  return ::testing::Throws<Error>(
      ::testing::AllOf(ResultOf([](const Error& error) { return error.code(); }, code),
                       ResultOf([](const Error& error) { return std::string(error.what()); },
                                HasSubstr(substring))));
}

/// Saves `state` from one process in `format`, which may be "ckpt".
inline void save_in_format(State state, const Path& path, const std::string& format) {
  const auto coordinator = create_coordinator({}, "save");
  if (format == "ckpt") {
    save(std::move(state), path, *coordinator, {}, get_default_storage());
  } else {
    save_as(std::move(state), path, format, *coordinator);
  }
}

inline std::string read_test_file(const Path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_test_file(const Path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

/// Calls `parse` with copies of `valid` in which one byte is replaced. Each call may return or
/// throw Error; any other exception, crash or sanitizer report fails the test. Returns the number
/// of copies that were rejected.
inline int count_rejected_mutations(const std::string& valid, const auto& parse) {
  int rejected_count = 0;
  for (size_t offset = 0; offset < valid.size(); ++offset) {
    for (const char byte : {'\0', '\xff', static_cast<char>(valid[offset] + 1)}) {
      std::string mutated = valid;
      mutated[offset] = byte;
      try {
        parse(mutated);
      } catch (const Error&) {
        ++rejected_count;
      }
    }
  }
  return rejected_count;
}

}  // namespace ckpt::test
