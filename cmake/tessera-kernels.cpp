// The one source of tessera::kernels: it instantiates what these headers mark with TESSERA_COMPILE_ONCE.
#define TESSERA_KERNELS_SOURCE

#include <tessera/device/cpu/attention.hpp>
#include <tessera/device/cpu/batch_norm.hpp>
#include <tessera/device/cpu/convolution.hpp>
#include <tessera/device/cpu/gemm.hpp>
#include <tessera/device/cpu/pooling.hpp>
#include <tessera/device/cpu/roi_align.hpp>
#include <tessera/device/cpu/row_norm.hpp>
#include <tessera/device/cpu/truncated_normal.hpp>
