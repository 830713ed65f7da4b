#pragma once

/// Marks a function that kernels call on any device. It adds attributes only: no body depends on the compiler, because
/// the `.cpp` and `.cu` files of one program share our symbols.
#ifdef __CUDACC__
#define TESSERA_HOST_DEVICE __host__ __device__
#else
#define TESSERA_HOST_DEVICE
#endif
