#pragma once

#include <string_view>

#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// What it takes to share memory on `D` with other libraries. Devices are numbered as in DLPack, and a stream is the
/// other library's.
template <class D>
struct ForeignMemory {
  /// Throws if it is plain that kernels cannot use `data`.
  static void check(std::string_view /*op*/, const void* /*data*/) {}
};

template <>
struct ForeignMemory<Cpu> : ForeignMemory<void> {
  static constexpr int dlpack_type = 1;
  static int dlpack_id() { return 0; }

  /// Whether kernels can use memory of a DLPack device. Type 3 is pinned host memory.
  static bool reaches(int type, int /*id*/) { return type == dlpack_type || type == 3; }

  static void do_nothing() {}

  /// Both order the work so far of one side before the later work of the other. They return what does the reverse,
  /// when the loan ends: on any thread, at any time, and without throwing.
  static auto lend(void* /*stream*/) { return &do_nothing; }
  static auto borrow(void* /*stream*/) { return &do_nothing; }
};

}  // namespace tessera::detail
