#pragma once

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/loader/prefetcher.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/cpu/runtime/cores.hpp>
#include <tessera/text/batches/lines.hpp>
#include <tessera/text/batches/token_file.hpp>
#include <tessera/text/tokenizer.hpp>

namespace tessera::data {

/// How a `TextDataset` reads its file.
struct TextDatasetOptions {
  /// Whether each line is a JSON object. By default it is if the file's name ends in .jsonl, .ndjson or .json.
  std::optional<bool> json_lines{};
  std::string field = "text";  ///< The key of the text in such an object.
  /// End each text with the tokenizer's `eos_token_id()`, if it has one and the text does not end with it already.
  bool add_eos = true;
  EncodeOptions encode{};  ///< For `Tokenizer::encode`.
  /// Tokenizing threads; by default as many as the rank has for kernels, and outside `launch` one for each core.
  std::optional<int> workers{};
};

}  // namespace tessera::data

namespace tessera::detail {

/// A `Prefetcher`'s job: some lines of a file, and their tokens.
struct LinesToTokenize {
  const Tokenizer* tokenizer;
  const data::TextDatasetOptions* options;
  std::string lines;
  std::int64_t lines_taken = 0;
  std::vector<std::int32_t> ids{};
  std::vector<std::int64_t> lengths{};
  std::optional<std::string> fault{};  ///< Of the last line taken.

  static std::int64_t tasks() { return 1; }

  void run(std::int64_t /*task*/) {
    try {
      for (std::string_view rest = lines; !rest.empty();) {
        ++lines_taken;
        if (const std::string_view line = take_line(rest); line.find_first_not_of(" \t") != line.npos) add(line);
      }
    } catch (const std::exception& error) {
      fault = error.what();
    }
  }

  void add(std::string_view line) {
    std::vector<std::int64_t> more = *options->json_lines
                                         ? tokenizer->encode(field_of_line(line, options->field), options->encode)
                                         : tokenizer->encode(line, options->encode);
    if (const auto eos = tokenizer->eos_token_id(); options->add_eos && eos && (more.empty() || more.back() != eos))
      more.push_back(*eos);
    ids.insert(ids.end(), more.begin(), more.end());
    lengths.push_back(static_cast<std::int64_t>(more.size()));
  }
};

}  // namespace tessera::detail

namespace tessera::data {

/// The token ids of each line of a file of plain text or JSON Lines. Blank lines are left out.
///
/// It tokenizes the file once, when it is made, and a bad line is then an error with its number. The ids wait in a
/// temporary file, so memory holds only 8 bytes a text. Copies share both: make it before `launch`, and ranks that are
/// threads need only one.
class TextDataset {
 public:
  /// Reads `path`, which is UTF-8.
  TextDataset(const std::filesystem::path& path, const Tokenizer& tokenizer, TextDatasetOptions options = {}) {
    const bool in_rank = detail::current<detail::RankContext>() != nullptr;
    const int workers = options.workers.value_or(in_rank ? detail::thread_count() : detail::available_cores());
    require(workers >= 1, "TextDataset: .workers is ", workers, ". Ask for 1 or more");
    options.json_lines = options.json_lines.value_or(is_named_json(path));
    const auto texts = std::make_shared<Texts>();
    detail::LineBlocks blocks(path);
    detail::Prefetcher<detail::LinesToTokenize> ahead(workers);
    for (std::int64_t line = 0; !blocks.done() || ahead.size() > 0;) {
      while (!blocks.done() && ahead.size() < 2 * workers)
        ahead.push(
            std::make_unique<detail::LinesToTokenize>(detail::LinesToTokenize{&tokenizer, &options, blocks.next()}));
      const auto job = ahead.pop([] {});
      line += job->lines_taken;
      if (job->fault) kit::fail("TextDataset: ", path.native(), ", line ", line, ": ", *job->fault);
      texts->ids.append(job->ids);
      for (const std::int64_t length : job->lengths) texts->starts.push_back(texts->starts.back() + length);
    }
    size_ = static_cast<std::int64_t>(texts->starts.size()) - 1;
    require(size_ > 0, "TextDataset: ", path.native(), " has no text");
    texts_ = texts;
  }

  /// The number of texts.
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// The number of tokens in all of them.
  [[nodiscard]] std::int64_t tokens() const { return start(size_) - start(0); }

  /// The number of tokens in one text.
  [[nodiscard]] std::int64_t length(std::int64_t index) const {
    detail::check_sample_index("TextDataset", index, size_);
    return start(index + 1) - start(index);
  }

  /// The ids of one text.
  std::vector<std::int64_t> operator[](std::int64_t index) const { return ids(index, 0, length(index)); }

  /// `count` ids of one text, from its `first` on.
  [[nodiscard]] std::vector<std::int64_t> ids(std::int64_t index, std::int64_t first, std::int64_t count) const {
    check_range("tokens", first, count, length(index));
    return texts_->ids.read(start(index) + first, count);
  }

  /// `count` texts from `first` on, such as those that are held out for validation. Nothing is copied.
  [[nodiscard]] TextDataset subset(std::int64_t first, std::int64_t count) const {
    check_range("texts", first, count, size_);
    TextDataset part = *this;
    part.first_ += first;
    part.size_ = count;
    return part;
  }

  /// By this a loader knows the data set when it resumes: a hash of the number of tokens, and of up to 4096 evenly
  /// spread texts' lengths and first 64 tokens.
  [[nodiscard]] std::uint64_t fingerprint() const {
    std::uint64_t hash = detail::hash_combine(0, tokens());
    for (std::int64_t index = 0; index < size_; index += size_ / 4096 + 1) {
      hash = detail::hash_combine(hash, length(index));
      for (const std::int64_t id : ids(index, 0, std::min<std::int64_t>(length(index), 64)))
        hash = detail::hash_combine(hash, id);
    }
    return hash;
  }

 private:
  struct Texts {
    detail::TokenFile ids;
    std::vector<std::int64_t> starts{0};
  };

  static bool is_named_json(const std::filesystem::path& path) {
    std::string ending = path.extension();
    for (char& letter : ending) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return ending == ".jsonl" || ending == ".ndjson" || ending == ".json";
  }

  static void check_range(const char* what, std::int64_t first, std::int64_t count, std::int64_t size) {
    require(first >= 0 && count >= 0 && count <= size - first, "TextDataset: there are no ", count, " ", what, " from ",
            first, " on among ", size);
  }

  [[nodiscard]] std::int64_t start(std::int64_t index) const {
    return texts_->starts[static_cast<std::size_t>(first_ + index)];
  }

  std::shared_ptr<const Texts> texts_;
  std::int64_t first_ = 0;
  std::int64_t size_ = 0;
};

}  // namespace tessera::data
