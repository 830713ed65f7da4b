#pragma once

#include <tessera/device/batch_norm.hpp>

namespace tessera::detail {

/// What a kernel does to its sums before it stores them: `affine(sum) + addend`, then a ReLU if asked. The affine map
/// is left out if its pointers are null, and so is `addend`, which lies like the result.
template <class T>
struct Epilogue {
  ChannelAffine<T> affine{};
  const T* addend = nullptr;
  bool relu = false;
};

}  // namespace tessera::detail
