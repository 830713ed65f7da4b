// The one source of tessera::kernels: it instantiates what these headers mark with TESSERA_COMPILE_ONCE.
#define TESSERA_KERNELS_SOURCE

#include <tessera/device/cpu/cpu.hpp>
