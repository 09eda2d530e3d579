// Conformance tests of the Source interface and of write transactions, for every writable format.

#include "ckpt/formats/convert.h"
#include "ckpt/formats/open.h"
#include "support/faulty_file_system.h"
#include "support/generators.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

class Formats : public ::testing::TestWithParam<std::string> {
 protected:
  void write(IndexTensor& full_tensor, const std::string& format,
             Storage& storage = get_default_storage()) {
    save_on_one_rank(make_single_tensor_state(full_tensor.tensor()), input);
    const bool shards = format == "shards";
    ConvertOptions options{.format = shards ? "safetensors" : format, .force = true};
    if (shards) options.max_shard_bytes = 1;
    if (format == "ckpt" || format == "dcp") options.ranks = 3;
    convert(input, path, options, storage);
  }

  TemporaryDirectory directory{"/dev/shm"};
  TemporaryDirectory input_directory{"/dev/shm"};
  Path path = directory.path / "c";
  Path input = input_directory.path / "c";
};

INSTANTIATE_TEST_SUITE_P(Each, Formats,
                         ::testing::Values("ckpt", "safetensors", "shards", "hdf5", "torch", "dcp",
                                           "libtorch"),
                         [](const auto& test) { return test.param; });

TEST_P(Formats, ReadOfAnyBoxMatchesDenseArray) {
  for (const Dims& shape : {Dims{}, Dims{5, 1, 7, 3}, Dims{13, 301, 257}}) {
    IndexTensor full_tensor(shape);
    write(full_tensor, GetParam());
    const auto source = open(path);
    EXPECT_TRUE(rc::check([&] {
      const Box box = any_box(shape);
      RC_ASSERT(read_test_tensor(*source, box) == full_tensor.at(box));
    }));
    EXPECT_THAT(source->verify({}), ::testing::IsEmpty());
  }
}

TEST_P(Formats, ReadIntoStridedTargetLeavesGapsUnchanged) {
  IndexTensor full_tensor({6, 5});
  write(full_tensor, GetParam());
  const auto source = open(path);
  std::vector<int32_t> target(60, -1);
  const View columns{
      reinterpret_cast<std::byte*>(target.data()), Box::from_shape({6, 5}), {8, 48}, 4, {}};
  source->read(std::array{Read{source->tree().find("w")->number, columns, "w"}}, {});
  for (int i = 0; i < 60; ++i) EXPECT_EQ(target[i], i % 2 == 1 ? -1 : i % 12 / 2 * 5 + i / 12);
}

TEST_P(Formats, ReadOfOutOfBoundsBoxIsRejected) {
  IndexTensor full_tensor({4});
  write(full_tensor, GetParam());
  EXPECT_EQ(catch_error([&] { read_test_tensor(*open(path), Box{{3}, {2}}); })->code(),
            ErrorCode::kInvalid);
}

TEST_P(Formats, OpenReadsNoTensorDataAndIdIsStable) {
  IndexTensor full_tensor({2048, 1024});
  write(full_tensor, GetParam());
  FaultyFileSystem storage;
  const std::string id = open(path, storage)->info().id;
  EXPECT_LT(storage.bytes_read, 256 << 10);
  EXPECT_EQ(open(path)->info().id, id);
  IndexTensor other({2048, 1024}, 1);
  write(other, GetParam());
  EXPECT_NE(open(path)->info().id, id);
}

// Simulates a killed process: every file system change after `allowed_call_count` calls fails.
TEST_P(Formats, KilledWriteIsAtomicAndNextWriteRemovesStaleFiles) {
  IndexTensor old_tensor({3});
  IndexTensor new_tensor({3}, 10);
  for (const char* old_format : {"ckpt", "safetensors", "shards", "dcp"}) {
    // Only safetensors output replaces safetensors shards.
    if (old_format == std::string("shards") && GetParam() != "shards" &&
        GetParam() != "safetensors")
      continue;
    for (const bool has_exchange : {true, false}) {
      for (int allowed_call_count = 0;; ++allowed_call_count) {
        SCOPED_TRACE(::testing::Message()
                     << old_format << " " << has_exchange << " " << allowed_call_count);
        std::filesystem::remove_all(path);
        write(old_tensor, old_format);
        FaultyFileSystem storage;
        storage.has_exchange = has_exchange;
        std::atomic<int> call_count = 0;
        storage.before = [&](auto&&...) {
          if (call_count++ >= allowed_call_count) throw Error(ErrorCode::kIo, "killed");
        };
        catch_error([&] { write(new_tensor, GetParam(), storage); });
        ASSERT_THAT(read_test_tensor(*open(path)),
                    ::testing::AnyOf(old_tensor.values, new_tensor.values));
        ASSERT_EQ(
            catch_error([&] { write(new_tensor, GetParam()); }).value_or(Error({}, "")).what(),
            std::string());
        ASSERT_EQ(read_test_tensor(*open(path)), new_tensor.values);
        ASSERT_EQ(std::distance(std::filesystem::directory_iterator(directory.path), {}), 1);
        if (call_count <= allowed_call_count) break;
      }
    }
  }
}

TEST_P(Formats, ConcurrentWriterOfAnyFormatIsRejected) {
  IndexTensor first({3});
  for (const char* old_format : {"", "ckpt", "torch", "dcp"}) {
    std::filesystem::remove_all(path);
    if (*old_format != '\0') write(first, old_format);
    FaultyFileSystem storage;
    int rejected_count = 0;
    storage.before = [&](std::string_view call, const Path&) {
      if (call != "sync" || rejected_count > 0) return;
      for (const char* format : {"ckpt", "torch", "dcp"}) {
        const auto error =
            catch_error([&] { convert(input, path, {.format = format, .force = true}); });
        rejected_count += error && error->code() == ErrorCode::kBusy ? 1 : 0;
      }
    };
    write(first, GetParam(), storage);
    EXPECT_EQ(rejected_count, 3) << old_format;
    EXPECT_EQ(read_test_tensor(*open(path)), first.values);
  }
}

TEST_P(Formats, FullDiskPreservesOldCheckpoint) {
  IndexTensor old_tensor({3});
  IndexTensor new_tensor({3 << 20});
  write(old_tensor, GetParam());
  for (const char* failing_call : {"write", "sync"}) {
    FaultyFileSystem storage;
    storage.before = [&](std::string_view call, const Path&) {
      if (call == failing_call) throw Error(ErrorCode::kIo, "full");
    };
    EXPECT_EQ(catch_error([&] { write(new_tensor, GetParam(), storage); })->code(), ErrorCode::kIo);
    EXPECT_EQ(read_test_tensor(*open(path)), old_tensor.values);
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory.path), {}), 1);
  }
}

}  // namespace
}  // namespace ckpt::test
