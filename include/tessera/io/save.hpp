#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tessera/array/replicas.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/io/safetensors/destination.hpp>
#include <tessera/io/safetensors/header.hpp>
#include <tessera/io/tensors.hpp>
#include <tessera/io/transfer/all_ranks.hpp>
#include <tessera/io/transfer/background_save.hpp>
#include <tessera/io/transfer/gather.hpp>
#include <tessera/io/transfer/own_part.hpp>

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

/// One save: what goes into which file, and which rank writes it. Every rank makes it, and then makes one of its calls.
class SavePlan {
 public:
  /// The replicas of the tensors in `equal` are taken to be so. Those of parameters are checked.
  SavePlan(const AllRanks& all, const std::filesystem::path& path, const std::vector<NamedVariable>& list,
           io::SaveOptions options, std::set<const Variable*> equal = {})
      : all_(&all), path_(path), equal_(std::move(equal)) {
    refuse_in_captured_step("save");
    LastSave::wait();
    options.metadata.emplace("format", "pt");  // Hugging Face's loaders ask for it.
    check(path, list, options.max_shard_bytes);
    stage(path, options.metadata);
  }

  void save() {
    write_now();
    all_->run([&] {
      if (const auto ending = std::move(destination_)) ending->commit();
    });
  }

  /// Without a shared disk rank 0 has no room for all the parts, so only the flush and the commit are left for later.
  std::shared_ptr<BackgroundSave> save_in_background() {
    std::vector<CopiedBox> copies;
    if (shared_) {
      all_->run([&] { copy_own_parts([&](CopiedBox copy) { copies.push_back(std::move(copy)); }); });
    } else {
      write_now();
    }
    auto save = std::make_shared<BackgroundSave>(all_->op(), *staging_, std::move(destination_), std::move(copies),
                                                 shared_ ? all_->communicator().ranks() : 1);
    LastSave::set(save, path_);
    return save;
  }

 private:
  void check(const std::filesystem::path& path, const std::vector<NamedVariable>& list,
             std::optional<std::int64_t> max_shard_bytes) {
    std::uint64_t hash = 0;
    all_->run([&] {
      check_listed(list);
      files_ = plan_files(path, list, max_shard_bytes);
      for (const auto& file : files_) {
        hash = hash_combine(hash, std::ssize(file));
        for (const auto& [name, variable] : file) {
          const Distribution& where = variable->array->distribution();
          require(where.mesh || all_->group().size() == 1, "\"", name,
                  "\" is Local, so each rank has its own. Make it ",
                  "global with to_global<Split<0>>(x, placement) or to_global<Broadcast>(x, placement)");
          require(!variable->array->storage->is_unset(), "\"", name,
                  "\" was made under nn::skip_init and has no values. Load it, or initialise it with nn::init");
          hash = where.hash(hash_text(hash, text(name, variable->array->elements().dtype, where.shape, where.sbp)));
        }
      }
    });
    require(all_->agree_on(hash), all_->op(),
            ": the ranks differ in the names, shapes or layouts of their tensors. Build the same model on every rank");
    // Not buffers: batch norm may keep each rank's own statistics, of which the first rank's are saved.
    std::vector<NamedArray> parameters;
    std::uint64_t alike = rounding_of_rank();
    for (const auto& [name, variable] : list) {
      if (!variable->frozen && !(variable->node && variable->node->is_leaf())) continue;
      parameters.push_back({name, variable->array.get()});
      equal_.insert(variable.get());
      alike = hash_text(alike, name);
    }
    check_replicas(all_->op(), *all_->communicator().world(), parameters);
    if (!all_->agree_on(alike)) equal_.clear();
  }

  /// Rank 0 makes the files, and the others look whether they see them.
  void stage(const std::filesystem::path& path, const io::Metadata& metadata) {
    std::vector<std::int64_t> starts(files_.size() + 1);  // Of each file's data, and then the save's id.
    all_->run([&] {
      if (all_->communicator().rank() != 0) return;
      starts.back() = std::chrono::system_clock::now().time_since_epoch().count();
      destination_ = std::make_unique<SaveDestination>(StagingFolder(path, starts.back()));
      for (std::size_t i = 0; i < files_.size(); ++i)
        starts[i] = destination_->add_file(stored_entries(files_[i]), metadata);
    });
    all_->maximise(starts);
    staging_.emplace(path, starts.back());
    starts_ = std::move(starts);
    std::vector<std::int64_t> unseen{staging_->is_visible() ? 0 : 1};
    all_->maximise(unseen);
    shared_ = unseen[0] == 0;
  }

  void for_each_tensor(FunctionRef<void(const Variable&, const SavedPlace&)> visit) const {
    for (std::size_t i = 0; i < files_.size(); ++i) {
      SavedPlace place{i, starts_[i]};
      for (const auto& [name, variable] : files_[i]) {
        visit(*variable, place);
        place.start += static_cast<std::int64_t>(variable->array->elements().bytes(variable->array->shape().product()));
      }
    }
  }

  void copy_own_parts(FunctionRef<void(CopiedBox)> take) const {
    for_each_tensor([&](const Variable& variable, const SavedPlace& place) {
      const Array& array = *variable.array;
      if (const std::optional<Box> box = box_to_write(array, equal_.contains(&variable)))
        for_each_piece(*box, row_major_order(box->shape.size()),
                       [&](const Box& piece) { take(CopiedBox(array, piece, place)); });
    });
  }

  void write_now() {
    StagedWriter writer(*staging_, !destination_);
    std::optional<std::string> failure;
    if (shared_) {
      failure = failure_of([&] {
        copy_own_parts([&](CopiedBox copy) { copy.write(writer); });
        writer.finish();
      });
    } else {
      PieceGatherer gatherer(*all_);
      for_each_tensor([&](const Variable& variable, SavedPlace place) {
        // After a failure rank 0 goes on receiving, since the others cannot know of it yet.
        gatherer.gather(*variable.array, [&](std::span<const std::byte> piece) {
          if (!failure) failure = failure_of([&] { writer.write(place.file, place.start, piece); });
          place.start += std::ssize(piece);
        });
      });
    }
    share_failure(all_->op(), all_->group(), failure);
  }

  const AllRanks* all_;
  std::filesystem::path path_;
  std::set<const Variable*> equal_;
  std::vector<std::vector<NamedVariable>> files_;
  std::vector<std::int64_t> starts_;
  std::optional<StagingFolder> staging_;
  std::unique_ptr<SaveDestination> destination_;
  bool shared_ = false;
};

}  // namespace detail

namespace io {

/// Writes a module's parameters and buffers, or other `Tensors`, as a safetensors file with PyTorch's names and shapes.
/// A path that ends in .json becomes the index of several files. Every rank calls it. If all see one disk, each writes
/// its own part, and otherwise rank 0 writes.
///
/// When it returns, the file is on the disk. Until then, whatever happens, the path holds what it held before.
inline void save(const std::filesystem::path& path, const Tensors& tensors, const SaveOptions& options = {}) {
  const detail::AllRanks all("io::save");
  detail::SavePlan(all, path, list_of(tensors), options).save();
}

/// A save that goes on in the background, whether or not this handle is kept.
class PendingSave {
 public:
  /// No save: `wait` returns at once.
  PendingSave() = default;
  /// \cond
  explicit PendingSave(std::shared_ptr<detail::BackgroundSave> save) : save_(std::move(save)) {}
  /// \endcond

  /// Returns when the file is on the disk. Every rank calls it, and all throw if the save has failed.
  void wait() const {
    if (save_) save_->wait();
  }

 private:
  std::shared_ptr<detail::BackgroundSave> save_;
};

/// As `save`, but it returns once this rank has copied its part to host memory, so the tensors may change at once. The
/// next save or load waits for it, as does the end of the launch, and throws its failure unless `wait` has.
inline PendingSave save_async(const std::filesystem::path& path, const Tensors& tensors,
                              const SaveOptions& options = {}) {
  const detail::AllRanks all("io::save_async");
  return PendingSave(detail::SavePlan(all, path, list_of(tensors), options).save_in_background());
}

}  // namespace io
}  // namespace tessera
