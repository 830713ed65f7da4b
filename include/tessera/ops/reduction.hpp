#pragma once

#include <cstdint>

namespace tessera {

/// What a loss does with its terms. It decides the result's type, so it is a template argument:
/// `cross_entropy<Reduction::none>(logits, labels)`. `batchmean` divides their sum by the extent of axis 0, as `kl_div`
/// is usually meant; losses on labels do not take it.
enum class Reduction : std::uint8_t { mean, sum, none, batchmean };

}  // namespace tessera
