#pragma once

// Device memory is mapped without access, except while work touches it, and pinned memory is closed while a copy that
// the host has not waited for uses it. So a page fault is either a mistake or tells what a kernel touches. A kernel is
// known only by its first read and its first write on each page: a race can be missed, but none is made up.

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "streams.hpp"

namespace doubles {

struct Access {
  std::uintptr_t begin;
  std::uintptr_t end;
  bool write;
  Stamp by;
};

struct Allocation {
  static constexpr int pinned = -1;

  std::uintptr_t begin;
  std::uintptr_t end;
  int gpu;                        ///< Or `pinned`.
  std::vector<Access> pending{};  ///< Copies of pinned memory that the host has not seen end.
};

void* allocate(std::size_t bytes, int gpu);
void deallocate(const Allocation& allocation);

/// The live allocation that holds `data`, or null.
Allocation* allocation_at(const void* data);

/// The bytes that are allocated on a GPU, or pinned.
std::size_t bytes_in_use(int gpu);

/// A word of a kernel's arguments. If it reads as an address in pageable host memory, its top is changed so that using
/// it faults. That is harmless where it is only stale padding.
std::uintptr_t seen_from_device(std::uintptr_t word);

/// Keeps the host off a range, if it is pinned, until it has waited for the copy `by`.
void hold_pinned_memory(const void* data, std::size_t bytes, bool write, const Stamp& by);

/// Gives the host back what it has waited for.
void release_pinned_memory();

using Page = std::array<std::byte, 4096>;
using Pages = std::map<Page*, Page>;

/// Until it is called with null, `originals` gets what each page held before the running work first wrote to it.
void journal_writes(Pages* originals);

/// Installs the fault handler, again if the test framework has replaced it.
void watch_memory();

/// Closes what the last work opened.
void close_memory();

}  // namespace doubles
