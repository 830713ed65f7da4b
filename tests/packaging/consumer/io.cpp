#include <fstream>

#include <tessera/io/reader.hpp>

int main() {
  std::ofstream("empty.safetensors", std::ios::binary).write("\2\0\0\0\0\0\0\0{}", 10);
  return tessera::io::Reader("empty.safetensors").size() == 0 ? 0 : 1;
}
