#include <tessera/device/cpu/cpu.hpp>
#include <tessera/ops/arithmetic.hpp>

using Row = tessera::Tensor<tessera::Cpu, float, tessera::Contiguous<1>, tessera::Split<0>>;

extern "C" [[gnu::visibility("default")]] void triple(Row& x) { x = x * 3; }
