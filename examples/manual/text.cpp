// The programs that docs/text.md quotes.
#include <cstdint>
#include <filesystem>
#include <ostream>
#include <vector>

#include <tessera/text/dataset.hpp>
#include <tessera/text/loader.hpp>
#include <tessera/text/tokenizer.hpp>

#include "../../tests/data/fixtures.hpp"
#include "manual.hpp"

using namespace tessera;

namespace {

std::filesystem::path model_folder() { return TESSERA_TEST_DIR "/text/tokenizers/llama2"; }

void encoding(World& /*world*/, std::ostream& out) {
  const std::filesystem::path folder = model_folder();
  // [encode]
  const Tokenizer tokenizer = Tokenizer::from_pretrained(folder);
  const std::vector<std::int64_t> ids = tokenizer.encode("Hello, 世界");
  out << ids.size() << " tokens: " << tokenizer.decode(ids, {.skip_special_tokens = true}) << '\n';
  // [encode]

  // [stream]
  DecodeStream stream = tokenizer.decode_stream();
  for (const std::int64_t id : ids) out << stream.push(id) << std::flush;
  out << stream.finish() << '\n';
  // [stream]
}

void text_batches(World& world, std::ostream& out) {
  const Tokenizer tokenizer = Tokenizer::from_pretrained(model_folder());
  const test::TemporaryFolder temporary;
  const std::filesystem::path file = temporary.path / "texts.txt";
  test::put_bytes(file, "the rank\nthe other ranks\na tensor and the other tensor\n");

  // [batches]
  using Tokens = Tensor<Cpu, std::int64_t, Contiguous<2>, Split<0>>;
  const data::TextDataset texts(file, tokenizer);
  auto loader = data::text_loader<Tokens>(texts, world.placement(), {.batch = 2, .shuffle = true}, {.max_length = 512});
  for (const auto& batch : loader) out << to_string(batch.tokens.shape()) << ", " << batch.targets << " labels\n";
  // [batches]
}

}  // namespace

int main() {
  run_example("encode", encoding);
  run_example("batches", text_batches);
}
