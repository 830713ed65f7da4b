#include <doctest/doctest.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>
#include <tessera/text/dataset.hpp>
#include <tessera/text/loader.hpp>

#include "data/fixtures.hpp"

namespace tessera::test::text_batches {
namespace {

using Ids = std::vector<std::int64_t>;
using Texts = std::vector<Ids>;
template <class S = Split<0>>
using Tokens = Tensor<Cpu, std::int64_t, Contiguous<2>, S>;
constexpr std::int64_t none = -100;

template <class X>
Ids whole(const X& x) {
  if constexpr (detail::sbp_of<X>.mesh_axes == 2) {
    return to_vector(to_global<Nd<Broadcast, Broadcast>>(x));
  } else {
    return to_vector(to_global<Broadcast>(x));
  }
}

/// Llama 2's fixture, which knows its end token, and files to read with it.
struct Files {
  TemporaryFolder folder;
  Tokenizer tokenizer = [this] {
    std::filesystem::copy(TESSERA_TEST_DIR "/text/tokenizers/llama2/tokenizer.json", folder.path);
    put_bytes(folder.path / "tokenizer_config.json", R"({"eos_token": "</s>"})");
    return Tokenizer::from_pretrained(folder.path);
  }();

  data::TextDataset open(const char* name, const std::string& content,
                         const data::TextDatasetOptions& options = {}) const {
    put_bytes(folder.path / name, content);
    return {folder.path / name, tokenizer, options};
  }

  Texts read(const char* name, const std::string& content, const data::TextDatasetOptions& options = {}) const {
    const data::TextDataset dataset = open(name, content, options);
    Texts texts;
    for (std::int64_t i = 0; i < dataset.size(); ++i) texts.push_back(dataset[i]);
    return texts;
  }
};

TEST_CASE("files as people save them read as clean ones") {
  const Files files;
  const Texts clean{files.tokenizer.encode("the café</s>"), files.tokenizer.encode(" 世界</s>")};
  CHECK(files.read("a.txt", "the café\n 世界\n") == clean);
  CHECK(files.read("a.txt", "\uFEFFthe café\r\n\r\n \t\r\n 世界") == clean);
  CHECK(files.read("a.txt", "\nthe café</s>\r\uFEFF 世界\r") == clean);
  CHECK(files.read("a.JSONL",
                   "\uFEFF{\"text\": \"the caf\\u00e9\"}\r\n\r\n{\"n\": {\"text\": 1}, \"text\": \" 世界\"}") == clean);
  CHECK(files.read("a.txt", "{\"body\": \"the café\"}\n{\"body\": \" 世界\"}\n",
                   {.json_lines = true, .field = "body"}) == clean);
  CHECK(files.read("a.txt", "the\n", {.add_eos = false}) == Texts{files.tokenizer.encode("the")});
}

TEST_CASE("a bad line is an error with its number") {
  const Files files;
  const std::string good = "{\"text\": \"a\"}\r\n\n";
  CHECK_REFUSED("a.jsonl, line 3: it is not JSON", files.open("a.jsonl", good + "{\"text\": \"a\n[\n"));
  CHECK_REFUSED("line 3: it has no \"text\"", files.open("a.jsonl", good + "{\"body\": \"a\"}"));
  CHECK_REFUSED("line 3: its \"text\" is no string", files.open("a.jsonl", good + "{\"text\": null}"));
  CHECK_REFUSED("line 1: it is no JSON object", files.open("a.json", "[\n" + good + "]"));
  CHECK_REFUSED("line 3: encode: the text is not UTF-8 at byte 4", files.open("a.txt", good + "caf\xE9\n"));
  CHECK_REFUSED("is UTF-16", files.open("a.txt", "\xFF\xFEz"));
  CHECK_REFUSED("is UTF-16", files.open("a.txt", std::string("a\0b\0", 4)));
  CHECK_REFUSED("has no text", files.open("a.txt", ""));
  CHECK_REFUSED("has no text", files.open("a.txt", "\n \n"));
  CHECK_REFUSED("cannot open", data::TextDataset(files.folder.path / "absent", files.tokenizer));
}

TEST_CASE("lines keep their order and numbers across the blocks of a large file") {
  const Files files;
  // The first block ends between a CR and its LF, and a later line is longer than a block.
  const std::string content =
      "a\n" + std::string((1 << 18) - 3, ' ') + "\r\nthe\r\n" + std::string(600'000, ' ') + "\nof\n";
  CHECK(files.read("a.txt", content, {.workers = 3}) == files.read("b.txt", "a\nthe\nof"));
  CHECK_REFUSED("line 6:", files.open("a.txt", content + "\xFF", {.workers = 3}));
}

TEST_CASE("a subset is a range of the texts") {
  const Files files;
  const data::TextDataset all = files.open("a.txt", "a\nthe other\nof\nto"), part = all.subset(1, 3).subset(0, 2);
  CHECK(part.size() == 2);
  CHECK(part[1] == all[2]);
  CHECK(part.tokens() == all.length(1) + all.length(2));
  CHECK_REFUSED("no sample 2 among 2", part[2]);
  CHECK_REFUSED("no 2 texts from 3 on among 4", all.subset(3, 2));
}

Texts uneven() { return {{1, 2}, {3, 4, 5, 6, 7}, {}, {8}, {9, 10, 11}}; }

template <class S, int N>
void check_padded(const Placement<N>& placement) {
  auto loader = data::text_loader<Tokens<S>>(uneven(), placement, {.batch = 3}, {.max_length = 4, .pad_id = 99});
  auto batch = loader.begin();
  CHECK(batch->tokens.shape() == Shape<2>{3, 4});
  CHECK(batch->targets == 4);
  const Texts first{whole(batch->tokens), whole(batch->labels), whole(batch->lengths)};
  CHECK(first[0] == Ids{1, 2, 99, 99, 3, 4, 5, 6, 99, 99, 99, 99});
  CHECK(first[1] == Ids{2, none, none, none, 4, 5, 6, none, none, none, none, none});
  CHECK(first[2] == Ids{2, 4, 0});
  CHECK(whole((++batch)->tokens) == Ids{8, 99, 99, 9, 10, 11});
  CHECK((++batch == loader.end()));
}

TEST_CASE("padded batches are the same in any SBP on any number of ranks") {
  for (const int ranks : {1, 2, 4})
    launch({.ranks = ranks}, [&](World& world) {
      check_padded<Split<0>>(world.placement());
      check_padded<Split<1>>(world.placement());
      check_padded<Broadcast>(world.placement());
      check_padded<PartialSum>(world.placement());
      if (ranks == 4) check_padded<Nd<Split<0>, Split<1>>>(world.mesh(2, 2));
    });
}

TEST_CASE("Local batches are a rank's rows, at the length of the whole batch") {
  launch({.ranks = 2}, [](World& world) {
    auto loader =
        data::text_loader<Tokens<Local>>(uneven(), world.placement(), {.batch = 2}, {.pad_to_multiple_of = 3});
    const auto batch = loader.begin();
    CHECK(to_vector(batch->tokens) == (world.rank() == 0 ? Ids{1, 2, 0, 0, 0, 0} : Ids{3, 4, 5, 6, 7, 0}));
    CHECK(batch->targets == 5);
  });
}

TEST_CASE("a rank outside the placement knows the shape of each batch") {
  launch({.ranks = 3}, [](World& world) {
    auto loader = data::text_loader<Tokens<>>(uneven(), world.placement({0, 2}), {.batch = 2});
    CHECK(loader.begin()->tokens.shape() == Shape<2>{2, 5});
  });
}

TEST_CASE("packed rows lose no token, and no label crosses from one text to the next") {
  for (const int ranks : {1, 4})
    launch({.ranks = ranks}, [](World& world) {
      auto loader =
          data::text_loader<Tokens<>>(uneven(), world.placement(), {.batch = 3}, {.max_length = 4, .pack = true});
      CHECK(loader.size() == 1);
      for (const auto& batch : loader) {
        CHECK(whole(batch.tokens) == Ids{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 0});
        CHECK(whole(batch.labels) == Ids{2, none, 4, 5, 6, 7, none, none, 10, 11, none, none});
        CHECK(whole(batch.documents) == Ids{0, 0, 1, 1, 0, 0, 0, 1, 0, 0, 0, 1});
        CHECK(whole(batch.positions) == Ids{0, 1, 0, 1, 0, 1, 2, 0, 0, 1, 2, 0});
        CHECK(whole(batch.lengths) == Ids{4, 4, 3});
        CHECK(batch.targets == 7);
      }
    });
}

TEST_CASE("a shuffled epoch of a file resumes on other ranks, and only with the same texts") {
  const Files files;
  std::string content;
  for (std::size_t line = 1; line <= 12; ++line) content += std::string(line, 'x') + " the\n";
  const data::TextDataset texts = files.open("a.txt", content), other = files.open("b.txt", "y" + content.substr(1));
  Texts lists;
  for (std::int64_t i = 0; i < texts.size(); ++i) lists.push_back(texts[i]);

  for (const bool pack : {false, true}) {
    const auto open = [&](World& world, const auto& dataset) {
      return data::text_loader<Tokens<>>(dataset, world.placement(), {.batch = 2, .shuffle = true, .seed = 5},
                                         {.max_length = 7, .pack = pack});
    };
    Texts labels;
    std::map<std::string, std::int64_t> state;
    launch({.ranks = 1}, [&](World& world) {
      for (const auto& batch : open(world, lists)) labels.push_back(whole(batch.labels));
      auto loader = open(world, texts);
      CHECK(whole(loader.begin()->labels) == labels.front());
      state = loader.state_dict();
    });
    launch({.ranks = 3}, [&](World& world) {
      auto loader = open(world, texts);
      loader.load_state_dict(state);
      Texts seen{labels.front()};
      for (const auto& batch : loader) seen.push_back(whole(batch.labels));
      CHECK(seen == labels);
      CHECK_REFUSED("other tokens", open(world, other).load_state_dict(state));
    });
  }
}

TEST_CASE("options that make no rows are refused") {
  launch({.ranks = 1}, [](World& world) {
    const auto open = [&](const data::TextBatchOptions& rows) {
      return data::text_loader<Tokens<>>(uneven(), world.placement(), {}, rows);
    };
    CHECK_REFUSED("Set .max_length", open({.pack = true}));
    CHECK_REFUSED(".max_length is 0", open({.max_length = 0}));
    CHECK_REFUSED(".pad_id is -1", open({.pad_id = -1}));
    CHECK_REFUSED("a divisor of .max_length", open({.max_length = 10, .pad_to_multiple_of = 4}));
  });
}

}  // namespace
}  // namespace tessera::test::text_batches
