#include "support/helpers.h"

#include <cstdlib>
#include <numeric>
#include <thread>

#include "ckpt/checkpoint/save.h"

namespace ckpt::test {

TemporaryDirectory::TemporaryDirectory(const Path& parent) {
  std::string pattern = parent / "libckpt-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path = pattern;
}

void MemoryStore::set(const std::string& key, const std::string& value) {
  const std::lock_guard guard(mutex);
  values[key] = value;
  bytes_set += value.size();
  largest_value = std::max(largest_value, value.size());
}

std::optional<std::string> MemoryStore::get(const std::string& key) {
  const std::lock_guard guard(mutex);
  return values.contains(key) ? std::optional(values[key]) : std::nullopt;
}

std::string MemoryStore::set_once(const std::string& key, const std::string& value) {
  const std::lock_guard guard(mutex);
  return values.try_emplace(key, value).first->second;
}

int64_t MemoryStore::add(const std::string& key, int64_t amount) {
  const std::lock_guard guard(mutex);
  std::string& value = values.try_emplace(key, "0").first->second;
  value = std::to_string(std::stoll(value) + amount);
  return std::stoll(value);
}

void MemoryStore::remove(const std::string& key) {
  const std::lock_guard guard(mutex);
  values.erase(key);
}

std::optional<Error> catch_error(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

std::vector<std::optional<Error>> run_ranks(int ranks, const std::function<void(Group)>& body,
                                            Store* store) {
  MemoryStore own;
  std::vector<std::optional<Error>> errors(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      errors[rank] =
          catch_error([&] { body({store != nullptr ? store : &own, rank, ranks, Seconds(60)}); });
    });
  }
  threads.clear();
  return errors;
}

IndexTensor::IndexTensor(Dims shape, int32_t first)
    : shape(std::move(shape)), values(count_elements(this->shape)) {
  std::iota(values.begin(), values.end(), first);
}

std::vector<int32_t> IndexTensor::at(const Box& box) const {
  std::vector<int32_t> found;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    bool inside = true;
    int64_t rest = i;
    for (size_t d = shape.size(); d-- > 0; rest /= shape[d]) {
      const int64_t x = rest % shape[d] - box.offset[d];
      inside = inside && x >= 0 && x < box.shape[d];
    }
    if (inside) found.push_back(values[i]);
  }
  return found;
}

State make_single_tensor_state(Tensor tensor) {
  State state;
  state.tree = Node::dict();
  state.tree.add(Node::string("w"), state.add(std::move(tensor)));
  return state;
}

void save_on_one_rank(State state, const Path& path, Storage& files) {
  save(std::move(state), path, *create_coordinator({}, format_operation_name("save", path)), {},
       files);
}

std::vector<int32_t> read_test_tensor(Source& source, const std::optional<Box>& box) {
  const TensorId id = source.tree().find("w")->number;
  const Box requested_box = box.value_or(Box::from_shape(source.tensor(id).shape));
  std::vector<int32_t> values(count_elements(requested_box.shape), -1);
  source.read(std::vector<Read>{{id, View::make_dense(values.data(), requested_box, 4), "w"}}, {});
  return values;
}

}  // namespace ckpt::test
