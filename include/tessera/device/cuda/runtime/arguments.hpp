#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/memory/storage.hpp>

// A replay gives each kernel the arguments that it was recorded with. So every number in them is part of what a
// captured step is, whichever op or option it came from. Their bytes cannot be compared as they are: padding is
// arbitrary, and addresses and random draws differ from run to run. So a struct is read member by member. A class with
// a constructor cannot be, and calls `note` with the members that matter in a function `compare(note)`.

namespace tessera::detail {

/// Returns the bytes of `value` up to the end of its last member.
template <class T>
std::size_t note_argument(StepWatch& watch, const T& value);

struct NoteEach {
  StepWatch* watch;

  void operator()(const auto&... values) const { (note_argument(*watch, values), ...); }
};

/// Converts to any type. As the initialiser of each member of an `Owner`, it learns their types in order, which give
/// their places in `object`.
template <class Owner>
struct MemberReader {
  StepWatch* watch;
  const Owner* object;
  std::size_t* end;

  template <class Member>
    requires(!std::same_as<Member, Owner>)
  operator Member() const {                         // NOLINT(google-explicit-constructor)
    std::array<std::byte, sizeof(Member)> bytes{};  // NOLINT(bugprone-sizeof-expression): it may be a pointer.
    const std::size_t start = round_bytes_up(*end, alignof(Member));
    if (start + bytes.size() <= sizeof(Owner))
      std::memcpy(bytes.data(), reinterpret_cast<const std::byte*>(object) + start, bytes.size());
    const auto member = std::bit_cast<Member>(bytes);
    const std::size_t used = note_argument(*watch, member);
    *end = start + bytes.size();
    if constexpr (std::is_base_of_v<Member, Owner>) {
      struct Derived : Member {
        char next;
      };
      if (sizeof(Derived) == sizeof(Member)) *end = start + used;  // Members go into the padding of this base.
    }
    return member;
  }
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
/// False unless `value` is a struct whose members are all public. `Before` numbers those known so far.
template <class T, std::size_t... Before>
bool note_members(const MemberReader<T>& reader, std::index_sequence<Before...> /*known*/) {
  constexpr std::size_t most_members = 64;
  constexpr bool complete = requires { T{(static_cast<void>(Before), reader)...}; };
  constexpr bool has_more = requires { T{(static_cast<void>(Before), reader)..., reader}; };
  if constexpr (complete && !has_more) {
    static_cast<void>(T{(static_cast<void>(Before), reader)...});
    return round_bytes_up(*reader.end, alignof(T)) == sizeof(T);
  } else if constexpr (sizeof...(Before) < most_members) {
    return note_members(reader, std::make_index_sequence<sizeof...(Before) + 1>{});
  } else {
    return false;
  }
}
#pragma GCC diagnostic pop

/// `std::span` or `cuda::std::span`.
template <class T>
inline constexpr bool is_span = requires(const T& value) { value.subspan(0); };

template <class T>
std::size_t note_argument(StepWatch& watch, const T& value) {
  if constexpr (std::is_empty_v<T>) {
    return 0;
  } else if constexpr (std::is_pointer_v<T>) {
    watch.note_address(reinterpret_cast<std::uintptr_t>(value));
  } else if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T> || Narrow<T>) {
    std::array<std::uint64_t, (sizeof(T) + 7) / 8> words{};
    std::memcpy(words.data(), &value, sizeof(T));
    for (const std::uint64_t word : words) watch.note(word);
  } else if constexpr (requires { value.compare(NoteEach{&watch}); }) {
    value.compare(NoteEach{&watch});
  } else if constexpr (is_span<T>) {  // Its elements are the GPU's.
    NoteEach{&watch}(value.data(), value.size());
  } else if constexpr (requires { value.begin() != value.end(); }) {
    for (const auto& each : value) note_argument(watch, each);
  } else if constexpr (!std::same_as<T, RandomDraw>) {  // Replays take new draws.
    if constexpr (std::is_aggregate_v<T> && std::is_trivially_copyable_v<T>) {
      std::size_t end = 0;
      if (note_members(MemberReader<T>{&watch, &value, &end}, std::index_sequence<>{})) return end;
    }
    watch.stay_eager("has a kernel whose members capture cannot read. Make it a struct of public numbers and pointers");
  }
  return sizeof(T);  // NOLINT(bugprone-sizeof-expression): it may be a pointer.
}

/// Tells the captured step that is running, if any, what goes into a launch.
void note_arguments(const auto&... arguments) {
  if (StepWatch* watch = current<StepWatch>()) [[unlikely]]
    (note_argument(*watch, arguments), ...);
}

}  // namespace tessera::detail
