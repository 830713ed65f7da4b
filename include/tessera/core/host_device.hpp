#pragma once

/// Marks a function that kernels call on any device. It adds attributes only: no body depends on the compiler, because
/// the `.cpp` and `.cu` files of one program share our symbols.
#ifdef __CUDACC__
#define TESSERA_HOST_DEVICE __host__ __device__
#else
#define TESSERA_HOST_DEVICE
#endif

/// Marks a function that only a GPU runs: a kernel of `launch_blocks`, and what it passes its `ThreadBlock` to.
#ifdef __CUDACC__
#define TESSERA_DEVICE __device__ __forceinline__
#else
#define TESSERA_DEVICE inline
#endif

/// Precedes a loop of fixed length whose arrays must stay in a GPU's registers.
#ifdef __CUDA_ARCH__
#define TESSERA_UNROLL _Pragma("unroll")
#else
#define TESSERA_UNROLL
#endif

/// Precedes a loop that is not worth the code of unrolling it for a GPU.
#ifdef __CUDA_ARCH__
#define TESSERA_ROLLED _Pragma("unroll 1")
#else
#define TESSERA_ROLLED
#endif
