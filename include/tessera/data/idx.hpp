#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/data/byte_reader.hpp>

namespace tessera::data {

/// The contents of an IDX file, with `values` in row-major order.
struct IdxArray {
  std::vector<std::int64_t> shape;   ///< Outermost axis first.
  std::vector<std::uint8_t> values;  ///< As many as the product of `shape`.
};

/// Reads an IDX file of `uint8_t`, the format of MNIST and Fashion-MNIST, plain or gzipped whatever its name. A file
/// that is not exactly what its header says is an `Error`. Needs the target `tessera::data`.
inline IdxArray read_idx(const std::filesystem::path& path) {
  const std::string what = detail::text("read_idx: ", path.string(), ": ");
  detail::ByteReader file(path.string(), what);

  std::array<std::uint8_t, 4> word{};
  const std::size_t magic_size = file.read(word.data(), word.size());
  require(magic_size > 0, what, "the file is empty");
  require(magic_size == word.size(), what, "cut off in the header, after ", magic_size, " bytes");
  require(word[0] == 0 && word[1] == 0 && word[3] != 0, what, "not an IDX file: it starts with the bytes ",
          detail::list_text(word), ", not with [0, 0, element type, number of axes]");
  require(word[2] == 8, what, "the element type is ", word[2], ", and only 8 (uint8_t) can be read");

  IdxArray array{std::vector<std::int64_t>(word[3]), {}};
  for (std::int64_t& extent : array.shape) {
    require(file.read(word.data(), word.size()) == word.size(), what, "cut off in the header, which has ",
            array.shape.size(), " axes");
    for (const std::uint8_t byte : word) extent = extent * 256 + byte;
  }
  const std::string shape = detail::list_text(array.shape);
  std::int64_t product = 1;
  for (const std::int64_t extent : array.shape) {
    if (extent == 0) continue;
    require(product <= std::numeric_limits<std::ptrdiff_t>::max() / extent, what, "the header is corrupt: its shape ",
            shape, " is too large for any memory");
    product *= extent;
  }
  const bool empty = std::find(array.shape.begin(), array.shape.end(), 0) != array.shape.end();
  const std::size_t count = empty ? 0 : static_cast<std::size_t>(product);

  // Memory grows with what the file really holds, not with what its header claims.
  for (std::size_t size = 0; size < count;) {
    array.values.resize(std::min(count, std::max<std::size_t>(2 * size, 1 << 20)));
    size += file.read(array.values.data() + size, array.values.size() - size);
    require(size == array.values.size(), what, "cut off: the shape ", shape, " has ", count, " values, and the file ",
            size, ". Fetch it again");
  }
  require(file.read(word.data(), 1) == 0, what, "there are bytes after the ", count, " values of the shape ", shape);
  return array;
}

}  // namespace tessera::data
