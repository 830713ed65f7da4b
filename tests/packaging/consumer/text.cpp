#include <tessera/text/tokenizer.hpp>

int main(int argc, char** argv) {
  if (argc < 2) return 0;
  const auto tokenizer = tessera::Tokenizer::from_pretrained(argv[1]);
  return tokenizer.decode(tokenizer.encode("cafe\u0301")) == "caf\u00E9" ? 0 : 1;
}
