#pragma once

#include <tessera/core/half.hpp>

// The CMake target tessera::kernels defines TESSERA_KERNELS_LINKED for the files that link it, and its own source
// defines TESSERA_KERNELS_SOURCE. They decide only where a kernel is instantiated, never what its body is, so files
// with and without them may share a program.

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are keywords and names of templates.
#define TESSERA_INSTANCES(keywords, kernel)         \
  keywords decltype(kernel<float>) kernel<float>;   \
  keywords decltype(kernel<double>) kernel<double>; \
  keywords decltype(kernel<Half>) kernel<Half>;     \
  keywords decltype(kernel<BFloat16>) kernel<BFloat16>;
// NOLINTEND(bugprone-macro-parentheses)

/// Leaves `kernel<T>` to tessera::kernels, for each `FloatDtype`. Define the kernel outside its class: compilers
/// instantiate an inline function regardless.
#if defined(TESSERA_KERNELS_SOURCE)
#define TESSERA_COMPILE_ONCE(kernel) TESSERA_INSTANCES(template, kernel)
#elif defined(TESSERA_KERNELS_LINKED)
#define TESSERA_COMPILE_ONCE(kernel) TESSERA_INSTANCES(extern template, kernel)
#else
#define TESSERA_COMPILE_ONCE(kernel)
#endif
