#include "memory.hpp"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "ledger.hpp"
#include "runtime.hpp"

// NOLINTBEGIN(performance-no-int-to-ptr): addresses are this file's subject.
namespace doubles {
namespace {

constexpr std::uintptr_t page_size = 4096;
constexpr std::uintptr_t arena_size = std::uintptr_t{1} << 39;
constexpr std::uintptr_t decoys = std::uintptr_t{1} << 45;  ///< Where Linux maps nothing.
constexpr std::uintptr_t decoys_size = std::uintptr_t{1} << 40;
constexpr std::uintptr_t malloc_alignment = 256;
constexpr int read_write = PROT_READ | PROT_WRITE;

std::uintptr_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }
std::uintptr_t page_floor(std::uintptr_t at) { return at / page_size * page_size; }
std::uintptr_t page_ceiling(std::uintptr_t at) { return page_floor(at + page_size - 1); }

std::uintptr_t map_closed(std::uintptr_t at, std::size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != 0 ? MAP_FIXED : 0);
  void* mapped = mmap(reinterpret_cast<void*>(at), bytes, PROT_NONE, flags, -1, 0);
  if (mapped == MAP_FAILED) violation("the double could not map memory");
  return address_of(mapped);
}

void protect(std::uintptr_t begin, std::uintptr_t end, int access) {
  if (mprotect(reinterpret_cast<void*>(page_floor(begin)), page_ceiling(end) - page_floor(begin), access) != 0)
    violation("the double could not protect memory");
}

/// Addresses are never used twice, so that a stale pointer always faults.
struct Arena {
  std::uintptr_t begin = map_closed(0, arena_size);
  std::uintptr_t next = begin + (1 << 30);
  std::map<std::uintptr_t, Allocation> allocations;     ///< By their ends.
  std::map<std::uintptr_t, std::vector<Access>> pages;  ///< The accesses that later ones could race with.
  std::map<int, std::size_t> bytes_in_use;
  std::set<Allocation*> opened;
  std::set<Allocation*> held;
  Pages* journal = nullptr;
  struct sigaction previous_handler{};

  bool holds(std::uintptr_t at) const { return at - begin < arena_size; }
};

Arena& arena() {
  static auto* const state = new Arena;
  return *state;
}

/// Device memory shuts out everything; pinned memory what would race with its pending copies.
void close_allocation(const Allocation& allocation) {
  protect(allocation.begin, allocation.end, allocation.gpu == Allocation::pinned ? read_write : PROT_NONE);
  for (const bool write : {false, true}) {
    for (const Access& copy : allocation.pending) {
      if (copy.write == write) protect(copy.begin, copy.end, write ? PROT_NONE : PROT_READ);
    }
  }
}

bool conflict(const Access& a, const Access& b) { return (a.write || b.write) && a.begin < b.end && b.begin < a.end; }

std::string describe(const Access& access) { return *access.by.name + (access.write ? " writes" : " reads"); }

/// Adds `access` to a page's history. Returns the complaint, if it races with an earlier one.
std::string record(std::vector<Access>& history, const Access& access, const Work& work) {
  std::string complaint;
  std::erase_if(history, [&](const Access& old) {
    if (!work.follows(old.by)) {
      if (conflict(old, access))
        complaint = describe(access) + " memory that " + describe(old) + " on another stream, with no event between";
      return false;
    }
    const bool superseded = access.begin <= old.begin && old.end <= access.end && (access.write || !old.write);
    return superseded || old.by.tick <= old.by.stream->observed;
  });
  history.push_back(access);
  return complaint;
}

bool open_for_work(std::uintptr_t begin, std::size_t bytes, bool write) {
  const Work* work = running_work();
  if (!expect(work != nullptr, "reads() and writes() are for use inside work")) return false;
  if (bytes == 0) return true;
  const Access access{begin, begin + bytes, write, work->stamp};
  const auto refuse = [&](const char* what) { return expect(false, describe(access) + what); };
  if (!arena().holds(begin)) return refuse(" through a host pointer");
  Allocation* allocation = allocation_at(reinterpret_cast<void*>(begin));
  if (allocation == nullptr || access.end > allocation->end) return refuse(" outside any live allocation");
  const bool on_device = allocation->gpu != Allocation::pinned;
  const bool is_copy = work->stamp.name->starts_with("cudaMemcpy");
  if (on_device && !is_copy && allocation->gpu != work->stamp.stream->gpu) return refuse(" memory of another GPU");

  arena().opened.insert(allocation);
  std::string complaint;
  for (std::uintptr_t page = page_floor(begin); page < access.end; page += page_size) {
    const auto [entry, fresh] = arena().pages.try_emplace(page);
    if (fresh && on_device) {
      protect(page, page + page_size, read_write);
      std::memset(reinterpret_cast<void*>(page), 0xFF, page_size);
    }
    const Access part{std::max(begin, page), std::min(access.end, page + page_size), write, work->stamp};
    if (std::string found = record(entry->second, part, *work); !found.empty()) complaint = std::move(found);
  }
  return expect(complaint.empty(), complaint);
}

void check_host_access(std::uintptr_t at, bool write) {
  Allocation* allocation = allocation_at(reinterpret_cast<void*>(at));
  const std::string host = write ? "host code writes" : "host code reads";
  if (allocation == nullptr) return violation(host + " outside any live allocation");
  if (allocation->gpu != Allocation::pinned) {
    arena().opened.insert(allocation);
    return violation(host + " device memory");
  }
  for (const Access& copy : allocation->pending) {
    if (conflict(copy, {at, at + 1, write, {}}))
      return violation(host + " pinned memory that " + describe(copy) + ", without waiting for it");
  }
}

// The fault is synchronous and comes from plain loads and stores, so the handler may lock and allocate.
void on_fault(int, siginfo_t* info, void* context) {
  const std::uintptr_t at = address_of(info->si_addr);
  if (running_work() != nullptr && at - decoys < decoys_size) {
    map_closed(page_floor(at), page_size);
  } else if (!arena().holds(at)) {
    sigaction(SIGSEGV, &arena().previous_handler, nullptr);
    return;
  }
  const bool write = (static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_ERR] & 2) != 0;
  const std::scoped_lock lock(big_lock());
  if (running_work() != nullptr) {
    open_for_work(at, 1, write);
  } else {
    check_host_access(at, write);
  }
  protect(at, at + 1, write ? read_write : PROT_READ);
  if (write && arena().journal != nullptr) {
    auto* page = reinterpret_cast<Page*>(page_floor(at));
    arena().journal->try_emplace(page, *page);
  }
}

bool open_range(const void* data, std::size_t bytes, bool write) {
  if (!expect(Ledger::active() == nullptr || !is_device_memory(data),
              "counted work lists all its ranges in one call of touches(), not by reads() and writes()"))
    return false;
  if (!open_for_work(address_of(data), bytes, write)) return false;
  if (bytes > 0) protect(address_of(data), address_of(data) + bytes, read_write);
  return true;
}

}  // namespace

bool reads(const void* data, std::size_t bytes) { return open_range(data, bytes, false); }
bool writes(void* data, std::size_t bytes) { return open_range(data, bytes, true); }

bool is_device_memory(const void* data) {
  const std::scoped_lock lock(big_lock());
  const Allocation* allocation = allocation_at(data);
  return allocation != nullptr && allocation->gpu != Allocation::pinned;
}

void* allocate(std::size_t bytes, int gpu) {
  watch_memory();
  // It ends as near as it can to a page that stays closed.
  const std::uintptr_t guard = arena().next + page_ceiling(bytes);
  if (!arena().holds(guard)) return nullptr;
  const std::uintptr_t begin = (guard - bytes) / malloc_alignment * malloc_alignment;
  arena().next = guard + page_size;
  arena().bytes_in_use[gpu] += bytes;
  close_allocation(arena().allocations[begin + bytes] = {begin, begin + bytes, gpu});
  return reinterpret_cast<void*>(begin);
}

void deallocate(const Allocation& allocation) {
  Arena& state = arena();
  const std::uintptr_t first = page_floor(allocation.begin);
  const std::uintptr_t end = allocation.end;
  if (!allocation.pending.empty()) violation("pinned memory is freed while " + describe(allocation.pending[0]) + " it");
  map_closed(first, page_ceiling(end) - first);
  state.pages.erase(state.pages.lower_bound(first), state.pages.lower_bound(end));
  state.bytes_in_use[allocation.gpu] -= end - allocation.begin;
  state.opened.erase(&state.allocations.at(end));
  state.held.erase(&state.allocations.at(end));
  state.allocations.erase(end);
}

Allocation* allocation_at(const void* data) {
  const auto found = arena().allocations.upper_bound(address_of(data));
  return found != arena().allocations.end() && found->second.begin <= address_of(data) ? &found->second : nullptr;
}

std::size_t bytes_in_use(int gpu) { return arena().bytes_in_use[gpu]; }

std::uintptr_t seen_from_device(std::uintptr_t word) {
  // Heaps and stacks lie in the upper half of the 47-bit address space.
  if (word >> 46U != 1 || arena().holds(word)) return word;
  unsigned char resident = 0;
  const bool mapped = mincore(reinterpret_cast<void*>(page_floor(word)), 1, &resident) == 0;
  return mapped ? decoys + word % decoys_size : word;
}

void hold_pinned_memory(const void* data, std::size_t bytes, bool write, const Stamp& by) {
  Allocation* allocation = allocation_at(data);
  if (allocation == nullptr || allocation->gpu != Allocation::pinned) return;
  allocation->pending.push_back({address_of(data), std::min(address_of(data) + bytes, allocation->end), write, by});
  arena().held.insert(allocation);
  close_allocation(*allocation);
}

void release_pinned_memory() {
  std::erase_if(arena().held, [](Allocation* allocation) {
    const auto seen = [](const Access& copy) { return copy.by.tick <= copy.by.stream->observed; };
    if (std::erase_if(allocation->pending, seen) > 0) close_allocation(*allocation);
    return allocation->pending.empty();
  });
}

void journal_writes(Pages* originals) { arena().journal = originals; }

void watch_memory() {
  struct sigaction handler{};
  sigaction(SIGSEGV, nullptr, &handler);
  if (handler.sa_sigaction == on_fault) return;
  handler = {};
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &arena().previous_handler);
}

void close_memory() {
  for (const Allocation* allocation : std::exchange(arena().opened, {})) close_allocation(*allocation);
}

}  // namespace doubles
// NOLINTEND(performance-no-int-to-ptr)
