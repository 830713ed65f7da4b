#pragma once

#include <vector>

#include <tessera/core/shape.hpp>

namespace tessera::testing {

/// A whole operand of any dtype, on the host: `Values{{2, 2}, {1, -2, 3, -4}}`.
struct Values {
  kit::Dims shape;           ///< Written as a braced list of extents, or a `Shape`.
  std::vector<double> data;  ///< In row-major order of the logical axes, whatever the format.
};

}  // namespace tessera::testing
