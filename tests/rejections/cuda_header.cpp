#if CASE == 1  // expect: <tessera/cuda.hpp> needs nvcc. Rename this file to .cu, or give it the CMake property LANGUAGE CUDA.
#include <tessera/cuda.hpp>
#endif
