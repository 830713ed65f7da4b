#pragma once

// Loss scaling, the checks of values and the rules for NaN need infinities and NaN. Accurate sums, `exp` and the
// rounding to `Half` need additions in the order written. A compiler that may assume otherwise drops them silently.

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Tessera gives wrong results under -ffast-math, -Ofast and their parts. Add -fno-fast-math after them."
#endif
