#pragma once

#include <zlib.h>

#include <array>
#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/io/reader.hpp>
#include <tessera/tessera.hpp>

// What a run is trained on, as texts in its checkpoint, so that no other run takes that checkpoint for its own.

/// Tells long inputs apart in eight letters.
class Checksum {
 public:
  void add(std::string_view bytes) {
    sum_ = crc32_z(sum_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
    sum_ = crc32_z(sum_, reinterpret_cast<const Bytef*>(""), 1);  // So that "ab", "c" is not "a", "bc".
  }
  void add(const std::vector<float>& values) {
    add({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  }

  [[nodiscard]] std::string text() const {
    std::array<char, 32> letters{};
    std::snprintf(letters.data(), letters.size(), "checksum %08lx", sum_);
    return letters.data();
  }

 private:
  uLong sum_ = 0;
};

/// By the values of the tensors for whose names `counts` holds, wherever the file is and however it is cut up.
inline std::string describe_weights(const tessera::io::Reader& weights, bool (*counts)(std::string_view name)) {
  using namespace tessera;
  Checksum sum;
  for (const auto& [name, stored] : weights) {
    if (!counts(name)) continue;
    if (stored.shape().size() == 1) sum.add(to_vector(io::read<Tensor<Cpu, float, Contiguous<1>, Local>>(stored)));
    if (stored.shape().size() == 2) sum.add(to_vector(io::read<Tensor<Cpu, float, Contiguous<2>, Local>>(stored)));
    if (stored.shape().size() == 4) sum.add(to_vector(io::read<Tensor<Cpu, float, Contiguous<4>, Local>>(stored)));
  }
  return "a file with " + sum.text();
}

/// Fails, with each difference, unless `checkpoint` has the texts of `recipe`. False if it has none of them.
inline bool check_recipe(const tessera::io::Reader& checkpoint, const tessera::io::Metadata& recipe) {
  bool has_any = false;
  std::string differences;
  for (const auto& [name, now] : recipe) {
    const auto saved = checkpoint.metadata().find(name);
    if (saved == checkpoint.metadata().end()) continue;
    has_any = true;
    if (saved->second != now)
      differences.append("\n  " + name + ": ").append(saved->second).append(" then, " + now + " now");
  }
  tessera::require(differences.empty(), checkpoint.path().string(), " is from another run:", differences,
                   "\nTo go on with that run, give what it had. To start a new one, give another --out");
  return has_any;
}
