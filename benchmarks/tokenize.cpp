// Tokenizes a file, and prints the milliseconds that it took and the number of tokens. tokenize_peer.py is its peer.
#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <iterator>
#include <string>

#include <tessera/io/read_text.hpp>
#include <tessera/text/dataset.hpp>
#include <tessera/text/tokenizer.hpp>

using namespace tessera;

int main(int argc, char** argv) {
  std::string model, file;
  bool whole = false;
  CLI::App app("Times the tokenizer");
  app.add_option("model", model, "A folder with a tokenizer.json")->required();
  app.add_option("file", file, "A text on each line")->required();
  app.add_flag("--whole", whole, "Encode the file as one string, on one thread");
  CLI11_PARSE(app, argc, argv);

  const Tokenizer tokenizer = Tokenizer::from_pretrained(model);
  const auto start = std::chrono::steady_clock::now();
  const std::int64_t tokens = whole ? std::ssize(tokenizer.encode(io::read_text(file)))
                                    : data::TextDataset(file, tokenizer, {.add_eos = false}).tokens();
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  std::printf("%.1f %lld\n", took.count(), static_cast<long long>(tokens));
}
