#include <fstream>

#include <tessera/data/idx.hpp>
#include <tessera/data/read_image.hpp>

int main(int argc, char** argv) {
  if (argc > 1) tessera::data::read_image(argv[1]);  // Needs both image libraries to link.
  std::ofstream("one.idx", std::ios::binary).write("\0\0\x08\x01\0\0\0\x01\x2a", 9);
  return tessera::data::read_idx("one.idx").values.at(0) == 42 ? 0 : 1;
}
