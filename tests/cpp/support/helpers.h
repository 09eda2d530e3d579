#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/distributed/coordinator.h"
#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"

namespace ckpt::test {

using ::testing::HasSubstr;

class TemporaryDirectory {
 public:
  explicit TemporaryDirectory(const Path& parent = std::filesystem::temp_directory_path());
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() { std::filesystem::remove_all(path); }

  Path path;
};

class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;
  std::string set_once(const std::string& key, const std::string& value) override;
  int64_t add(const std::string& key, int64_t amount) override;
  void remove(const std::string& key) override;

  std::mutex mutex;
  std::map<std::string, std::string> values;
  size_t largest_value = 0;
  size_t bytes_set = 0;
};

/// Returns the Error that `action` throws, if any.
std::optional<Error> catch_error(const std::function<void()>& action);

/// Runs `body` as each rank, on its own thread, and returns what each threw.
std::vector<std::optional<Error>> run_ranks(int ranks, const std::function<void(Group)>& body,
                                            Store* store = nullptr);

/// An int32 tensor whose elements count up from `first` in row-major order.
struct IndexTensor {
  explicit IndexTensor(Dims shape, int32_t first = 0);

  [[nodiscard]] View view() { return View::make_dense(values.data(), Box::from_shape(shape), 4); }
  [[nodiscard]] Tensor tensor() { return Tensor::from_view({"int32", 4}, view()); }

  /// Returns the elements of `box`, computed individually.
  [[nodiscard]] std::vector<int32_t> at(const Box& box) const;

  Dims shape;
  std::vector<int32_t> values;
};

/// Returns the state {"w": tensor}.
State make_single_tensor_state(Tensor tensor);

void save_on_one_rank(State state, const Path& path, Storage& storage = get_default_storage());

/// Reads `box` of the tensor "w", or the entire tensor.
std::vector<int32_t> read_test_tensor(Source& source, const std::optional<Box>& box = std::nullopt);

}  // namespace ckpt::test
