#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <tessera/array/replicas.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/io/safetensors/destination.hpp>
#include <tessera/io/safetensors/header.hpp>
#include <tessera/io/tensors.hpp>
#include <tessera/io/transfer/all_ranks.hpp>
#include <tessera/io/transfer/gather.hpp>

namespace tessera {
namespace io {

/// For `save` and `Checkpoint::save`.
struct SaveOptions {
  Metadata metadata{};  ///< UTF-8 texts, which `Reader::metadata` returns.
  /// For a path that ends in .json: the bytes of tensors in each file, unless one alone has more. If left out, 5 GB.
  std::optional<std::int64_t> max_shard_bytes = std::nullopt;
};

}  // namespace io

namespace detail {

/// The tensors of each file, widest dtype first so that all are aligned.
inline std::vector<std::vector<NamedVariable>> plan_files(const std::filesystem::path& path,
                                                          const std::vector<NamedVariable>& list,
                                                          std::optional<std::int64_t> max_shard_bytes) {
  const bool indexed = is_stored_index(path);
  const std::int64_t capacity = max_shard_bytes.value_or(5'000'000'000);
  require(indexed || !max_shard_bytes, ".max_shard_bytes needs an index. Save to ", path.native(), ".index.json");
  require(capacity > 0, ".max_shard_bytes is ", capacity, ". Give 1 or more");
  require(!indexed || !list.empty(), "there are no tensors for an index. Save to a .safetensors file");
  std::vector<std::vector<NamedVariable>> files(1);
  std::int64_t filled = 0;
  for (const NamedVariable& each : list) {
    const Array& array = *each.variable->array;
    const auto bytes = static_cast<std::int64_t>(array.elements().bytes(array.shape().product()));
    if (indexed && filled > 0 && filled + bytes > capacity) files.emplace_back();
    filled = (files.back().empty() ? 0 : filled) + bytes;
    files.back().push_back(each);
  }
  for (std::vector<NamedVariable>& file : files) {
    std::multimap<std::size_t, NamedVariable, std::greater<>> by_width;
    for (const NamedVariable& each : file) by_width.emplace(each.variable->array->elements().size, each);
    file.clear();
    for (const auto& [width, each] : by_width) file.push_back(each);
  }
  return files;
}

inline std::vector<StoredEntry> stored_entries(const std::vector<NamedVariable>& file) {
  std::vector<StoredEntry> entries;
  entries.reserve(file.size());
  for (const auto& [name, variable] : file) {
    const Array& array = *variable->array;
    const std::int64_t begin = entries.empty() ? 0 : entries.back().bytes.end;
    const auto bytes = static_cast<std::int64_t>(array.elements().bytes(array.shape().product()));
    entries.push_back({name,
                       &stored_dtype_of(array.elements()),
                       {array.shape().begin(), array.shape().end()},
                       {begin, begin + bytes}});
  }
  return entries;
}

inline void save_listed(const AllRanks& all, const std::filesystem::path& path, const std::vector<NamedVariable>& list,
                        io::SaveOptions options) {
  refuse_in_captured_step("save");
  options.metadata.emplace("format", "pt");  // Hugging Face's loaders ask for it.
  std::vector<std::vector<NamedVariable>> files;
  std::uint64_t hash = 0;
  all.run([&] {
    check_listed(list);
    files = plan_files(path, list, options.max_shard_bytes);
    for (const auto& file : files) {
      for (const auto& [name, variable] : file) {
        const Distribution& where = variable->array->distribution();
        require(where.mesh || all.group().size() == 1, "\"", name, "\" is Local, so each rank has its own. Make it ",
                "global with to_global<Split<0>>(x, placement) or to_global<Broadcast>(x, placement)");
        require(!variable->array->storage->is_unset(), "\"", name,
                "\" was made under nn::skip_init and has no values. Load it, or initialise it with nn::init");
        hash = where.hash(hash_text(hash, text(name, variable->array->elements().dtype, where.shape, where.sbp)));
      }
    }
  });
  require(all.agree_on(hash), all.op(),
          ": the ranks differ in the names, shapes or layouts of their tensors. Build the same model on every rank");
  // Not buffers: batch norm may keep each rank's own statistics, of which the first rank's are saved.
  std::vector<NamedArray> parameters;
  for (const auto& [name, variable] : list)
    if (variable->frozen || (variable->node && variable->node->is_leaf()))
      parameters.push_back({name, variable->array.get()});
  check_replicas(all.op(), *all.communicator().world(), parameters);

  std::optional<SaveDestination> destination;
  all.run([&] {
    if (all.communicator().rank() == 0) destination.emplace(path, files.size());
  });
  // After a failure rank 0 goes on receiving, since the others cannot know of it yet.
  std::optional<std::string> failure;
  const auto attempt = [&](FunctionRef<void()> step) {
    if (destination && !failure) failure = failure_of(step);
  };
  PieceGatherer gatherer(all);
  for (const auto& file : files) {
    attempt([&] { destination->start(stored_entries(file), options.metadata); });
    for (const NamedVariable& each : file)
      gatherer.gather(*each.variable->array,
                      [&](std::span<const std::byte> piece) { attempt([&] { destination->write(piece); }); });
  }
  attempt([&] { destination->commit(); });
  destination.reset();
  share_failure(all.op(), all.group(), failure);
}

}  // namespace detail

namespace io {

/// Writes a module's parameters and buffers, or other `Tensors`, as a safetensors file with PyTorch's names and shapes.
/// A path that ends in .json becomes the index of several files. Every rank calls it, and rank 0 writes.
///
/// When it returns, the file is on the disk. Until then, whatever happens, the path holds what it held before.
inline void save(const std::filesystem::path& path, const Tensors& tensors, const SaveOptions& options = {}) {
  detail::save_listed(detail::AllRanks("io::save"), path, list_of(tensors), options);
}

}  // namespace io
}  // namespace tessera
