#include <doctest/doctest.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <tessera/data/idx.hpp>

namespace tessera::test::data_idx {

using data::IdxArray;
using data::read_idx;
using Bytes = std::vector<std::uint8_t>;
using Extents = std::vector<std::int64_t>;

const std::filesystem::path fashion_mnist = "/usr/share/datasets/fashion-mnist";

Bytes operator+(Bytes a, const Bytes& b) {
  for (const std::uint8_t byte : b) a.push_back(byte);
  return a;
}

Bytes first(Bytes bytes, std::size_t count) {
  bytes.resize(count);
  return bytes;
}

Bytes header(const Extents& shape, std::uint8_t type = 8) {
  Bytes bytes{0, 0, type, static_cast<std::uint8_t>(shape.size())};
  for (const std::int64_t extent : shape)
    for (const int shift : {24, 16, 8, 0}) bytes.push_back(static_cast<std::uint8_t>(extent >> shift));
  return bytes;
}

Bytes gzip(Bytes plain) {
  Bytes packed(plain.size() * 2 + 100);
  z_stream stream{};
  REQUIRE(deflateInit2(&stream, 1, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY) == Z_OK);
  stream.next_in = plain.data();
  stream.avail_in = static_cast<uInt>(plain.size());
  stream.next_out = packed.data();
  stream.avail_out = static_cast<uInt>(packed.size());
  REQUIRE(deflate(&stream, Z_FINISH) == Z_STREAM_END);
  deflateEnd(&stream);
  return first(packed, stream.total_out);
}

/// Always named .gz, since the name must not matter.
struct File {
  explicit File(const Bytes& bytes) {
    std::ofstream(path, std::ios::binary)
        .write(reinterpret_cast<const char*>(bytes.data()), static_cast<std::streamsize>(bytes.size()));
  }
  ~File() { std::filesystem::remove(path); }

  std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("tessera_idx_test_" + std::to_string(getpid()) + ".gz");
};

void check_error_at(const std::filesystem::path& path, const std::string& cause) {
  std::string message = "no error";
  try {
    read_idx(path);
  } catch (const tessera::Error& error) {
    message = error.what();
  }
  INFO(message, "; wanted: ", cause);
  CHECK(message.starts_with("read_idx: " + path.string() + ": "));
  CHECK(message.find(cause) != std::string::npos);
}

void check_error(const Bytes& bytes, const std::string& cause) { check_error_at(File(bytes).path, cause); }

const Bytes small = header({2, 3}) + Bytes{0, 1, 2, 253, 254, 255};

TEST_CASE("plain and gzipped files give their shape and values") {
  Bytes values(3 * 1000 * 700);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::uint8_t>(i * i >> 9U);
  const Bytes head = header({3, 1000, 700});
  for (const Bytes& bytes : {head + values, gzip(head + values), gzip(head) + gzip(values)}) {
    const IdxArray array = read_idx(File(bytes).path);
    CHECK(array.shape == Extents{3, 1000, 700});
    CHECK(array.values == values);
  }
}

TEST_CASE("an axis may be empty") {
  const IdxArray array = read_idx(File(header({0, 28, 28})).path);
  CHECK(array.shape == Extents{0, 28, 28});
  CHECK(array.values.empty());
}

TEST_CASE("a missing or unreadable file is named") {
  check_error_at(TESSERA_TEST_DIR "/no such file", "cannot open it: No such file");
  check_error_at(TESSERA_TEST_DIR, "cannot read it: Is a directory");
}

TEST_CASE("a file cut off anywhere is an error") {
  check_error({}, "the file is empty");
  check_error(gzip({}), "the file is empty");
  check_error(first(small, 16), "the shape [2, 3] has 6 values, and the file 4");
  check_error(gzip(first(small, 16)), "the shape [2, 3] has 6 values, and the file 4");
  for (const Bytes& whole : {small, gzip(small)})
    for (std::size_t size = 1; size < whole.size(); ++size) check_error(first(whole, size), "cut off");
}

TEST_CASE("a wrong checksum or length is an error") {
  for (const std::size_t from_end : {1, 8}) {
    Bytes bytes = gzip(small);
    bytes[bytes.size() - from_end] ^= 1U;
    check_error(bytes, "the gzip data is corrupt");
  }
}

TEST_CASE("other formats and element types are errors") {
  check_error({'<', 'h', 't', 'm', 'l', '>'}, "not an IDX file: it starts with the bytes [60, 104, 116, 109]");
  check_error(header({}) + Bytes{1}, "not an IDX file");
  check_error(header({1}, 13) + Bytes(4), "the element type is 13");
}

TEST_CASE("trailing bytes are an error") {
  check_error(small + Bytes{0}, "bytes after the 6 values of the shape [2, 3]");
  check_error(gzip(small + Bytes{0}), "bytes after the 6 values");
  check_error(gzip(small) + gzip(small), "bytes after the 6 values");
  check_error(gzip(small) + Bytes{'x'}, "bytes after the gzip data");
}

TEST_CASE("an absurd header is an error, not an allocation") {
  check_error(header({1 << 30, 1 << 30}) + Bytes{1}, "has 1152921504606846976 values, and the file 1");
  check_error(header({0xffffffff, 0xffffffff}), "[4294967295, 4294967295] is too large");
  check_error(header({0, 1 << 30, 1 << 30, 16}), "too large");
}

TEST_CASE("Fashion-MNIST's test set has 1,000 images of each class" * doctest::skip(!exists(fashion_mnist))) {
  CHECK(read_idx(fashion_mnist / "t10k-images-idx3-ubyte.gz").shape == Extents{10000, 28, 28});
  const Bytes labels = read_idx(fashion_mnist / "t10k-labels-idx1-ubyte.gz").values;
  for (int label = 0; label < 10; ++label) CHECK(std::count(labels.begin(), labels.end(), label) == 1000);
}

}  // namespace tessera::test::data_idx
