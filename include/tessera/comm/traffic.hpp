#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

#include <tessera/core/process_wide.hpp>
#include <tessera/sbp/collective.hpp>

namespace tessera {

namespace detail {
class TESSERA_VISIBLE Communicator;
}

/// The collectives that one rank has taken part in, and the bytes it has sent. An all-reduce of B bytes over n ranks
/// counts as 2 B (n - 1) / n, the least that any algorithm sends. A group of one rank has no traffic.
class Traffic {
 public:
  ///@{
  /// Of one kind of collective.
  [[nodiscard]] std::int64_t calls(Collective kind) const { return calls_[index(kind)]; }
  [[nodiscard]] std::int64_t bytes(Collective kind) const { return bytes_[index(kind)]; }
  ///@}

  ///@{
  /// Of all kinds together.
  [[nodiscard]] std::int64_t calls() const { return total(calls_); }
  [[nodiscard]] std::int64_t bytes() const { return total(bytes_); }
  ///@}

  /// The traffic between two readings.
  friend Traffic operator-(Traffic later, const Traffic& earlier) {
    for (std::size_t i = 0; i < later.calls_.size(); ++i) {
      later.calls_[i] -= earlier.calls_[i];
      later.bytes_[i] -= earlier.bytes_[i];
    }
    return later;
  }

  /// A table with a row for each kind of collective that was used.
  friend std::string to_string(const Traffic& traffic) {
    const auto row = [](std::string_view name, const std::string& calls, const std::string& bytes) {
      std::array<char, 80> line{};
      std::snprintf(line.data(), line.size(), "%-14s %8s %14s", std::string(name).c_str(), calls.c_str(),
                    bytes.c_str());
      return std::string(line.data());
    };
    std::string out = row("collective", "calls", "bytes sent");
    for (std::size_t i = 0; i < traffic.calls_.size(); ++i) {
      if (traffic.calls_[i] == 0) continue;
      out +=
          '\n' + row(detail::collective_names[i], std::to_string(traffic.calls_[i]), std::to_string(traffic.bytes_[i]));
    }
    return out + '\n' + row("total", std::to_string(traffic.calls()), std::to_string(traffic.bytes()));
  }

 private:
  friend class detail::Communicator;
  using Counts = std::array<std::int64_t, detail::collective_names.size()>;

  static std::size_t index(Collective kind) { return static_cast<std::size_t>(kind); }
  static std::int64_t total(const Counts& counts) {
    std::int64_t sum = 0;
    for (const std::int64_t count : counts) sum += count;
    return sum;
  }

  void record(Collective kind, std::size_t bytes) {
    ++calls_[index(kind)];
    bytes_[index(kind)] += static_cast<std::int64_t>(bytes);
  }

  Counts calls_{};
  Counts bytes_{};
};

}  // namespace tessera
