#pragma once

#include <cstdint>

namespace tessera {

/// What a loss does with its terms. It decides the result's type, so it is a template argument:
/// `cross_entropy<Reduction::none>(logits, labels)`.
enum class Reduction : std::uint8_t { mean, sum, none };

}  // namespace tessera
