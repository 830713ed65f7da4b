// Fuzzes the readers of safetensors files, indexes and checkpoints. What it finds goes into the tests beside it.
//
//   clang++-19 -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover -Iinclude tests/io/fuzz.cpp
//   mkdir corpus && ./a.out -max_total_time=60 corpus tests/io/files
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include <tessera/comm/launch.hpp>
#include <tessera/io/checkpoint.hpp>

namespace {

using namespace tessera;

/// Refusal is an `Error`; any other exception is a finding.
void tolerate_refusal(detail::FunctionRef<void()> work) {
  try {
    work();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

/// Whatever the reader accepts must be readable in full.
void read_all(const io::StoredTensor& stored) {
  const detail::StoredView& view = view_of(stored);
  if (view.shape.size() > max_axes || view.dtype->to_reals == nullptr) return;
  const detail::Box whole = detail::Box::whole(detail::stored_shape(view, static_cast<int>(view.shape.size())));
  detail::for_each_piece(whole, view.order(), [&](const detail::Box& piece) {
    detail::StoredPieces(view, *detail::find_stored_dtype("F16")).read(piece, view.order());
    if (view.dtype->is_integer())
      tolerate_refusal(
          [&] { detail::StoredPieces(view, *detail::find_stored_dtype("I32")).read(piece, view.order()); });
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

/// Mostly mends the header's length, or few mutants would get past it.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  size = LLVMFuzzerMutate(data, size, most);
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const std::size_t end = bytes.rfind('}');
  if (seed % 4 != 0 && end != std::string_view::npos && end >= 8) {
    const std::uint64_t length = std::min(bytes.find_first_not_of(' ', end + 1), size) - 8;
    std::memcpy(data, &length, sizeof length);
  }
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const int file = memfd_create("input", 0);
  static const std::string path = detail::text("/proc/self/fd/", file);
  if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) != static_cast<ssize_t>(size)) std::abort();

  tolerate_refusal([&] { detail::parse_stored_index("index", {reinterpret_cast<const char*>(data), size}); });
  std::optional<io::Reader> reader;
  tolerate_refusal([&] { reader.emplace(path); });
  if (!reader) return 0;
  for (const auto& [name, stored] : *reader) {
    read_all(stored);
    if (stored.shape().size() > 1) read_all(stored.transpose(0, -1).slice(0, 1).slice(1, 0, -1));
  }
  if (!reader->metadata().contains("tessera.checkpoint")) return 0;
  launch({.ranks = 1, .threads = 1}, [](World& /*world*/) {
    double best = 0;
    bool nesterov = false;
    const io::Checkpoint run{{"best", best}, {"nesterov", nesterov}};
    tolerate_refusal(
        [&] { run.load(path, {.rename = {{"*.1.nesterov", "nesterov"}}, .skip = {"l*", "m*", "no*", "o*"}}); });
  });
  return 0;
}
// NOLINTEND(readability-identifier-naming)
