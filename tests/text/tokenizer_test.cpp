#include <doctest/doctest.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include <tessera/text/tokenizer.hpp>

#include "data/fixtures.hpp"

namespace tessera::test::text_tokenizer {
namespace {

using Ids = std::vector<std::int64_t>;
using Json = nlohmann::json;

std::filesystem::path fixtures() { return TESSERA_TEST_DIR "/text/tokenizers"; }
Tokenizer tiny(const char* name) { return Tokenizer::from_pretrained(fixtures() / name); }

/// GPT-2's fixture with a JSON merge patch.
Tokenizer patched(const std::string& patch) {
  const TemporaryFolder folder;
  Json file = Json::parse(bytes_in(fixtures() / "gpt2/tokenizer.json"));
  file.merge_patch(Json::parse(patch));
  put_bytes(folder.path / "tokenizer.json", file.dump());
  return Tokenizer::from_pretrained(folder.path);
}

Tokenizer splitting_at(const std::string& regex) {
  return patched(R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": )" +
                 Json(regex).dump() + "}}}");
}

TEST_CASE("ids and decoded texts equal Hugging Face's") {
  const char* larger = std::getenv("TESSERA_TEST_TOKENIZERS");
  int count = 0;
  for (const auto& folder : std::filesystem::directory_iterator(larger != nullptr ? larger : fixtures())) {
    const Tokenizer tokenizer = Tokenizer::from_pretrained(folder.path());
    std::ifstream cases(folder.path() / "cases.jsonl");
    for (std::string line; std::getline(cases, line); ++count) {
      const Json expected = Json::parse(line);
      const bool plain = expected["plain"];
      INFO(folder.path().filename().string(), " ", expected["text"].dump(-1, ' ', true));
      const Ids ids = expected["ids"];
      CHECK(tokenizer.encode(expected["text"].get<std::string>(),
                             {.add_special_tokens = !plain, .split_special_tokens = plain}) == ids);
      CHECK(tokenizer.decode(ids, {.skip_special_tokens = expected["skip"]}) == expected["decoded"].get<std::string>());
    }
  }
  CHECK(count > 300);
}

TEST_CASE("a stream gives whole characters, each as soon as it is complete") {
  const std::string rare = "\U0001F9ED";  // Four tokens.
  for (const char* name : {"gpt2", "llama2"}) {
    const Tokenizer tokenizer = tiny(name);
    const std::string words = "the 世界 " + rare;
    const Ids ids = tokenizer.encode(words, {.add_special_tokens = false});
    DecodeStream stream = tokenizer.decode_stream();
    std::string all;
    for (const std::int64_t id : ids) {
      CHECK(all.find(rare) == std::string::npos);
      all += stream.push(id);
      CHECK(detail::valid_utf8_size(all) == all.size());
    }
    CHECK(all == words);
    CHECK(stream.finish().empty());
  }
}

TEST_CASE("bytes that make no character decode as U+FFFD") {
  const Tokenizer llama = tiny("llama2"), gpt = tiny("gpt2");
  const Ids cut{*llama.token_to_id("<0xF0>"), *llama.token_to_id("<0x9F>"), *llama.token_to_id("a")};
  CHECK(llama.decode(cut) == "\uFFFD\uFFFDa");
  Ids ids = gpt.encode("\U0001F9ED");
  ids.pop_back();
  CHECK(gpt.decode(ids) == "\uFFFD");
  CHECK(gpt.decode(Ids{gpt.size()}).empty());
  CHECK_REFUSED("-100 is no token", gpt.decode(Ids{-100}));
}

TEST_CASE("a text that is not UTF-8 is refused") {
  const Tokenizer tokenizer = tiny("qwen2");
  for (const char* bad : {"ab\xE9 ", "ab\x80", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80", "ab\xE4\xB8"})
    CHECK_REFUSED("not UTF-8 at byte 3", tokenizer.encode(bad));
}

TEST_CASE("very long words, runs of spaces and runs of marks come back as they were") {
  std::string marks = "x", sorted = "x";
  for (int i = 0; i < 50'000; ++i) marks += "\u0315\u0316";
  for (const char* mark : {"\u0316", "\u0315"})
    for (int i = 0; i < 50'000; ++i) sorted += mark;
  const Tokenizer qwen = tiny("qwen2"), llama = tiny("llama2");
  CHECK((qwen.decode(qwen.encode(marks)) == sorted));
  for (const std::string& run : {std::string(200'000, 'a'), std::string(200'000, ' ') + "a"}) {
    for (const Tokenizer& tokenizer : {qwen, llama}) {
      const Ids ids = tokenizer.encode(run, {.add_special_tokens = false});
      CHECK(ids.size() <= run.size() / 2 + 2);
      CHECK((tokenizer.decode(ids) == run));
    }
  }
}

TEST_CASE("merges may be strings, and the model may name no type, as in GPT-2's file") {
  const Json file = Json::parse(bytes_in(fixtures() / "gpt2/tokenizer.json"));
  Json patch = Json::parse(R"({"model": {"type": null, "end_of_word_suffix": "", "merges": []}})");
  for (const Json& pair : file["model"]["merges"])
    patch["model"]["merges"].push_back(pair[0].get<std::string>() + " " + pair[1].get<std::string>());
  CHECK(patched(patch.dump()).encode("the other tensors") == tiny("gpt2").encode("the other tensors"));
}

TEST_CASE("a folder names the tokens that begin and end a text") {
  const TemporaryFolder folder;
  copy(fixtures() / "llama2/tokenizer.json", folder.path);
  CHECK(!Tokenizer::from_pretrained(folder.path).eos_token_id());
  put_bytes(folder.path / "config.json", R"({"bos_token_id": 5, "eos_token_id": [6, 7]})");
  CHECK(Tokenizer::from_pretrained(folder.path).eos_token_id() == 6);
  put_bytes(folder.path / "tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "eos_token": "</s>"})");
  const Tokenizer tokenizer = Tokenizer::from_pretrained(folder.path);
  CHECK(tokenizer.bos_token_id() == 1);
  CHECK(tokenizer.id_to_token(*tokenizer.eos_token_id()) == "</s>");
  CHECK(!tokenizer.token_to_id("no such token"));
  CHECK_REFUSED("no token -1", tokenizer.id_to_token(-1));
}

TEST_CASE("other tokenizers are refused by name") {
  CHECK_REFUSED("tokenizer.json: the model Unigram is not", patched(R"({"model": {"type": "Unigram"}})"));
  CHECK_REFUSED("the model WordPiece", patched(R"({"model": {"type": null, "merges": null,
      "max_input_chars_per_word": 100}, "normalizer": {"type": "BertNormalizer"}})"));
  CHECK_REFUSED("BPE with dropout", patched(R"({"model": {"dropout": 0.1}})"));
  CHECK_REFUSED("BPE with end_of_word_suffix", patched(R"({"model": {"end_of_word_suffix": "</w>"}})"));
  CHECK_REFUSED("neither ByteLevel nor byte_fallback", patched(R"({"pre_tokenizer": null})"));
  CHECK_REFUSED("the normalizer Lowercase", patched(R"({"normalizer": {"type": "Lowercase"}})"));
  CHECK_REFUSED("the pre-tokenizer Whitespace", patched(R"({"pre_tokenizer": {"type": "Whitespace"}})"));
  CHECK_REFUSED("the post-processor BertProcessing", patched(R"({"post_processor": {"type": "BertProcessing"}})"));
  CHECK_REFUSED("the decoder CTC", patched(R"({"decoder": {"type": "CTC"}})"));
  CHECK_REFUSED("read its \\w otherwise", splitting_at("\\w+"));
  CHECK_REFUSED("read its \\p{Han} otherwise", splitting_at("\\p{Han}"));
  CHECK_REFUSED("can match an empty text", splitting_at("a*"));
}

TEST_CASE("damaged files are errors") {
  CHECK_REFUSED("does not compile", splitting_at("(a"));
  CHECK_REFUSED("is not in the vocabulary", patched(R"({"model": {"merges": ["q q"]}})"));
  CHECK_REFUSED("too large for a token", patched(R"({"model": {"vocab": {"a": 4000000000}}})"));
  CHECK_REFUSED("is damaged", patched(R"({"model": {"vocab": null}})"));
  const TemporaryFolder folder;
  CHECK_REFUSED("is no folder", Tokenizer::from_pretrained(folder.path / "absent"));
  CHECK_REFUSED("has no tokenizer.json", Tokenizer::from_pretrained(folder.path));
  put_bytes(folder.path / "tokenizer.json", "{\"model\": ");
  CHECK_REFUSED("tokenizer.json is damaged", Tokenizer::from_pretrained(folder.path));
}

}  // namespace
}  // namespace tessera::test::text_tokenizer
