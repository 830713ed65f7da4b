#include "fiber.hpp"

asm(R"(
  .pushsection .text
  .globl doubles_switch_stack
  .type doubles_switch_stack, @function
doubles_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .size doubles_switch_stack, . - doubles_switch_stack
  .popsection
)");
