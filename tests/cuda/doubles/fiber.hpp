#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "runtime.hpp"

/// Saves the registers that a call preserves, and the stack in `*from`; goes on where `to` was saved. `swapcontext`
/// would make a system call each time.
extern "C" void doubles_switch_stack(void** from, void* to);

namespace doubles {

/// A stack for a function that can be left and resumed. It has room for the handler of page faults, and is never freed.
class Fiber {
 public:
  /// Makes the next `resume` call `entry`, which never returns. `number` staggers the stacks over the cache's sets.
  void restart(void (*entry)(), unsigned number) {
    if (stack_ == nullptr) {
      void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      expect(mapped != MAP_FAILED && mprotect(mapped, 4096, PROT_NONE) == 0, "the double could not map a stack");
      stack_ = static_cast<std::byte*>(mapped);
    }
    auto* top = reinterpret_cast<std::uintptr_t*>(stack_ + bytes - std::size_t{number} % 64 * 1088);
    top[-1] = 0;  // Where `entry` would return to, which ends a backtrace.
    top[-2] = reinterpret_cast<std::uintptr_t>(entry);
    saved_ = top - 2 - saved_registers;
  }

  void resume() { doubles_switch_stack(&caller_, saved_); }
  void suspend() { doubles_switch_stack(&saved_, caller_); }

 private:
  static constexpr std::size_t bytes = 256 << 10;
  static constexpr int saved_registers = 6;

  std::byte* stack_ = nullptr;
  void* saved_ = nullptr;
  void* caller_ = nullptr;
};

}  // namespace doubles
