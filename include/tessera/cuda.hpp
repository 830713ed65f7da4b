#pragma once

// The `Cuda` device, with all of the core library. Include it in `.cu` files and link `tessera::cuda`.

#if !defined(__CUDACC__) && !defined(THRUST_DEVICE_SYSTEM)
#error "<tessera/cuda.hpp> needs nvcc. Rename this file to .cu, or give it the CMake property LANGUAGE CUDA."
#else

#include <tessera/comm/nccl/gpu_transport.hpp>
#include <tessera/device/cuda/attention.hpp>
#include <tessera/device/cuda/batch_norm.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/convolution.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/gemm.hpp>
#include <tessera/device/cuda/group_norm.hpp>
#include <tessera/device/cuda/pooling.hpp>
#include <tessera/device/cuda/roi_align.hpp>
#include <tessera/device/cuda/row_norm.hpp>
#include <tessera/device/cuda/runtime/foreign_memory.hpp>
#include <tessera/device/cuda/selection.hpp>
#include <tessera/device/cuda/softmax.hpp>
#include <tessera/device/cuda/step_graph.hpp>
#include <tessera/device/cuda/truncated_normal.hpp>
#include <tessera/tessera.hpp>

#endif
