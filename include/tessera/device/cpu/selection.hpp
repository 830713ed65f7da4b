#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/family.hpp>
#include <tessera/device/loops/lines.hpp>
#include <tessera/device/loops/vector.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/selection.hpp>

namespace tessera::detail {

/// Keys with their positions, and as much spare room. Equal keys stay in the order in which they were added.
template <class Key>
struct KeyBuffer {
  struct Item {
    Key key;
    std::uint32_t position;
  };

  Item* items;
  Item* spare;

  /// The first `sorted` are in order already.
  [[gnu::noinline]] void sort(std::int64_t sorted, std::int64_t count) {
    if (count - sorted > 2) return count > most_counted ? sort_by_bytes(count) : sort_by_counting(count);
    for (; sorted < count; ++sorted) {
      const Item item = items[sorted];
      std::int64_t slot = sorted;
      for (; slot > 0 && item.key < items[slot - 1].key; --slot) items[slot] = items[slot - 1];
      items[slot] = item;
    }
  }

 private:
  static constexpr std::size_t lanes = 8;
  static constexpr std::int64_t most_counted = sizeof(Key) == 4 ? 128 : 32;

  /// An item goes after as many as have a smaller key. That takes n n comparisons, but whole registers of them, and no
  /// branch.
  void sort_by_counting(std::int64_t count) {
    using Signed = std::make_signed_t<Key>;  // Signed comparisons are the cheap ones.
    const auto size = static_cast<std::size_t>(count);
    std::array<Signed, most_counted + lanes> keys;
    std::array<std::uint8_t, most_counted> ties{};
    for (std::size_t i = 0; i < size; ++i) keys[i] = static_cast<Signed>(items[i].key ^ ~(~Key{0} >> 1U));
    for (std::size_t lane = 0; lane < lanes; ++lane) keys[size + lane] = 0;
    for (std::size_t first = 0; first < size; first += lanes) {
      Vector<Signed, lanes / 2 * sizeof(Key)> low, high, low_rank{}, high_rank{};
      load(low, &keys[first]);
      load(high, &keys[first + lanes / 2]);
      for (std::size_t i = 0; i < size; ++i) {
        low_rank -= low > keys[i];
        high_rank -= high > keys[i];
      }
      std::array<Signed, lanes> ranks;
      store(ranks.data(), low_rank);
      store(ranks.data() + lanes / 2, high_rank);
      for (std::size_t i = first; i < std::min(first + lanes, size); ++i) {
        const auto rank = static_cast<std::size_t>(ranks[i - first]);
        spare[rank + ties[rank]++] = items[i];
      }
    }
    std::swap(items, spare);
  }

  static std::size_t byte_of(Key key, std::size_t byte) { return key >> (8 * byte) & 0xffU; }

  /// A radix sort from the lowest byte up, which skips the bytes that all keys share.
  void sort_by_bytes(std::int64_t count) {
    std::array<std::array<std::uint32_t, 256>, sizeof(Key)> slots{};
    [&]<std::size_t... Byte>(std::index_sequence<Byte...>) {
      for (std::int64_t i = 0; i < count; ++i) {
        const Key key = items[i].key;
        (++slots[Byte][byte_of(key, Byte)], ...);
      }
    }(std::make_index_sequence<sizeof(Key)>{});
    for (std::size_t byte = 0; byte < sizeof(Key); ++byte) {
      if (slots[byte][byte_of(items[0].key, byte)] == count) continue;
      std::uint32_t total = 0;
      for (std::uint32_t& slot : slots[byte]) total += std::exchange(slot, total);
      Item* const to = spare;
      for (const Item *from = items, *end = items + count; from != end; ++from) {
        const Item item = *from;
        to[slots[byte][byte_of(item.key, byte)]++] = item;
      }
      std::swap(items, spare);
    }
  }
};

/// Finds the best `k` of a run. It keeps the best so far, collects the values that beat the worst of those, and sorts
/// whenever `capacity` is reached. Few values of a long run get that far, and the others cost a comparison each.
template <class T>
struct BestOfRun {
  using Key = SortKey<T>;
  static constexpr std::int64_t block = 16;

  const T* values;
  std::int64_t stride;
  std::int64_t length;
  bool largest;

  /// The first sort takes a few more, since nearly each of those would need a sort of its own.
  static std::int64_t room_for(std::int64_t capacity) { return std::max<std::int64_t>(capacity, 32); }

  void find(KeyBuffer<Key>& buffer, std::int64_t k, std::int64_t capacity) const {
    if constexpr (sizeof(Key) == 4)
      if (k <= 4 && length <= 16) return find_few(buffer, k);
    std::int64_t next = 0;
    for (; next < std::min(room_for(capacity), length); ++next) buffer.items[next] = item(next);
    buffer.sort(0, next);
    while (next < length) {
      const auto worst = buffer.items[k - 1];
      const Wide<T> bound = widen(values[worst.position * stride]);
      std::int64_t held = k;
      while (next < length && held < capacity) {
        while (stride == 1 && next + block <= length && !may_beat(values + next, bound)) next += block;
        for (const std::int64_t end = std::min(next + block, length); next < end && held < capacity; ++next)
          if (const auto found = item(next); found.key < worst.key) buffer.items[held++] = found;
      }
      buffer.sort(k, held);
    }
  }

 private:
  /// For a short run, as when a router picks experts. With its position an item is one number, which sinks through the
  /// best so far without a branch.
  void find_few(KeyBuffer<Key>& buffer, std::int64_t k) const {
    std::uint64_t first = ~std::uint64_t{0}, second = first, third = first, fourth = first;
    for (std::int64_t at = 0; at < length; ++at) {
      std::uint64_t sinking = std::uint64_t{item(at).key} << 32U | static_cast<std::uint64_t>(at);
      const auto offer = [&](std::uint64_t& place) {
        const std::uint64_t better = std::min(place, sinking);
        sinking ^= std::exchange(place, better) ^ better;
      };
      offer(first), offer(second);
      if (k > 2) offer(third), offer(fourth);
    }
    auto* out = buffer.items;
    for (const std::uint64_t each : {first, second, third, fourth})
      *out++ = {static_cast<Key>(each >> 32U), static_cast<std::uint32_t>(each)};
  }

  [[nodiscard]] typename KeyBuffer<Key>::Item item(std::int64_t at) const {
    return {sort_key(values[at * stride]) ^ (largest ? ~Key{0} : 0), static_cast<std::uint32_t>(at)};
  }

  /// True too where a NaN leaves it open.
  bool may_beat(const T* first, Wide<T> bound) const {
    int beaten = 0;
    if (largest) {
      for (std::int64_t lane = 0; lane < block; ++lane) beaten += widen(first[lane]) <= bound ? 1 : 0;
    } else {
      for (std::int64_t lane = 0; lane < block; ++lane) beaten += widen(first[lane]) >= bound ? 1 : 0;
    }
    return beaten < block;
  }
};

template <>
struct SortedRuns<Cpu> {
  static constexpr bool exists = true;

  /// A whole line, if its positions fit 32 bits.
  static std::int64_t run(const Lines& /*from*/, std::int64_t /*k*/) { return std::int64_t{1} << 31; }

  template <DtypePolicy T>
  static void sort(const T* x, const Lines& from, std::int64_t* out, const Lines& to, bool largest, std::int64_t k) {
    using Buffer = KeyBuffer<SortKey<T>>;
    const std::int64_t longest = std::min(run(from, k), from.length);
    const std::int64_t capacity = std::min(longest, k <= 16 ? k + 1 : std::max<std::int64_t>(3 * k, 256));
    const std::int64_t tasks = task_count(from.count, ceil_div(1 << 12, from.length));
    const std::int64_t room = BestOfRun<T>::room_for(capacity);
    const Scratch<Cpu, typename Buffer::Item> memory(2 * room * std::min<std::int64_t>(tasks, thread_count()));
    parallel_tasks(tasks, [&](std::int64_t task, int thread) {
      Buffer buffer{memory.data() + 2 * room * thread, memory.data() + 2 * room * thread + room};
      const Range lines = balanced_part({0, from.count}, tasks, task);
      for (std::int64_t line = lines.begin; line < lines.end; ++line) {
        for (std::int64_t begin = 0; begin < from.length; begin += longest) {
          const std::int64_t length = std::min(longest, from.length - begin);
          BestOfRun<T>{x + from.start(line) + begin * from.stride, from.stride, length, largest}.find(buffer, k,
                                                                                                      capacity);
          std::int64_t* best = out + to.start(line) + begin * to.stride;
          for (std::int64_t rank = 0, step = to.stride, count = std::min(k, length); rank < count; ++rank)
            best[rank * step] = begin + buffer.items[rank].position;
        }
      }
    });
  }
};

}  // namespace tessera::detail
