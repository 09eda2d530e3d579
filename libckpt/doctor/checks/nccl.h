// The NCCL functions that an all-reduce needs, loaded with dlopen(). The types are declared here so
// that the build does not need NCCL; its ABI fixes them for all 2.x versions.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace ckpt::doctor {

/// Its methods may block indefinitely, and throw kDevice on failure.
class Nccl {
 public:
  struct Id {
    unsigned char bytes[128];
  };

  /// If `library` is unset, searches in order: an already loaded library, LD_LIBRARY_PATH, the pip
  /// package in this program's or the active environment, and the system directories.
  explicit Nccl(const std::optional<std::filesystem::path>& library);

  /// Why the library could not be loaded; empty on success.
  [[nodiscard]] const std::string& error_message() const { return error_message_; }

  /// Returns the library's version and path.
  [[nodiscard]] std::string get_description() const;

  [[nodiscard]] Id create_id() const;

  /// Returns the communicator, on the current context's GPU.
  [[nodiscard]] void* init_communicator(const Id& id, int rank, int size) const;

  void all_reduce_sum(void* communicator, const void* input, void* output, size_t count,
                      void* stream) const;

 private:
  template <class Signature>
  Signature* find_symbol(const char* name) const;
  void check(int result, const char* call) const;

  void* library_ = nullptr;
  std::string error_message_;
};

}  // namespace ckpt::doctor
