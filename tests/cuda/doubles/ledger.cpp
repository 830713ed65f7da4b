#include "ledger.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "memory.hpp"
#include "runtime.hpp"
#include "streams.hpp"

// NOLINTBEGIN(performance-no-int-to-ptr): addresses are this file's subject.
namespace doubles {
namespace {

thread_local Ledger* own_ledger = nullptr;

/// The words among some bytes that point into device memory.
std::vector<std::uintptr_t> device_addresses(const void* data, std::size_t bytes) {
  std::vector<std::uintptr_t> words(bytes / sizeof(std::uintptr_t));
  if (!words.empty()) std::memcpy(words.data(), data, words.size() * sizeof(std::uintptr_t));
  std::erase_if(words, [](std::uintptr_t word) { return !is_device_memory(reinterpret_cast<void*>(word)); });
  return words;
}

}  // namespace

Ledger::Ledger(std::function<std::string()> op) : op_(std::move(op)) {
  expect(std::exchange(own_ledger, this) == nullptr, "this thread is counting already");
}

Ledger::~Ledger() { own_ledger = nullptr; }

Ledger* Ledger::active() { return own_ledger; }

void Ledger::allocated(const void* block, std::size_t bytes) {
  const std::scoped_lock lock(big_lock());
  if (!is_device_memory(block)) return;
  blocks_[reinterpret_cast<std::uintptr_t>(block)] = {bytes};
  segments_.insert(allocation_at(block)->begin);
  in_use_ += bytes;
}

void Ledger::released(const void* block) {
  const auto found = blocks_.find(reinterpret_cast<std::uintptr_t>(block));
  if (found == blocks_.end()) return;
  in_use_ -= found->second.bytes;
  blocks_.erase(found);
}

void Ledger::add_launch() {
  if (joining <= 1) ++tally().launches;
  if (joining == 1) joining = 2;
}

void Ledger::add_kernel(const void* arguments, std::size_t bytes) {
  const std::set<Block*> named = blocks_at(device_addresses(arguments, bytes));
  std::size_t moved = 0;
  std::size_t largest = 0;
  bool in_place = true;
  for (Block* block : named) {
    moved += block->bytes;
    largest = std::max(largest, block->bytes);
    in_place = std::exchange(block->used, true) && in_place;
    for (Block* listed : blocks_at(block->table)) {
      moved += 2 * listed->bytes;
      listed->used = true;
    }
  }
  tally().bytes += moved + (in_place ? largest : 0);
}

void Ledger::add_range(const void* data, std::size_t bytes) {
  if (bytes == 0 || !is_device_memory(data)) return;
  tally().bytes += bytes;
  if (Block* block = block_at(reinterpret_cast<std::uintptr_t>(data))) block->used = true;
}

void Ledger::add_copy(const void* to, const void* from, std::size_t bytes) {
  constexpr std::size_t largest_table = 4 << 20;
  ++tally().copies;
  Block* block = block_at(reinterpret_cast<std::uintptr_t>(to));
  if (block != nullptr && !is_device_memory(from) && bytes <= largest_table)
    block->table = device_addresses(from, bytes);
}

Tally& Ledger::tally() {
  Tally& own = by_op[op_()];
  own.peak = std::max(own.peak, in_use_);
  return own;
}

Ledger::Block* Ledger::block_at(std::uintptr_t address) {
  auto found = blocks_.upper_bound(address);
  if (found == blocks_.begin()) return nullptr;
  --found;
  return address - found->first < found->second.bytes ? &found->second : nullptr;
}

std::set<Ledger::Block*> Ledger::blocks_at(const std::vector<std::uintptr_t>& addresses) {
  std::set<Block*> found;
  for (const std::uintptr_t address : addresses) {
    const Allocation* segment = allocation_at(reinterpret_cast<void*>(address));
    if (Block* block = block_at(address)) {
      found.insert(block);
    } else if (segment != nullptr && !segments_.contains(segment->begin)) {
      found.insert(&(unpooled_[segment->begin] = {segment->end - segment->begin, true}));
    }
  }
  return found;
}

}  // namespace doubles
// NOLINTEND(performance-no-int-to-ptr)
