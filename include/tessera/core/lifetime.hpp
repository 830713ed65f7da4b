#pragma once

#include <utility>

#include <tessera/core/shared.hpp>

namespace tessera::detail {

/// A member by which others learn that its holder has ended, or has been assigned to.
class Lifetime {
 public:
  /// True until then.
  using Witness = Shared<bool>;

  Lifetime() = default;
  Lifetime(const Lifetime& /*other*/) {}
  Lifetime(Lifetime&& other) noexcept { other.renew(); }
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): nothing is copied.
  Lifetime& operator=(const Lifetime& /*other*/) {
    renew();
    return *this;
  }
  Lifetime& operator=(Lifetime&& other) noexcept {
    renew();
    other.renew();
    return *this;
  }
  ~Lifetime() { *alive_ = false; }

  [[nodiscard]] const Witness& witness() const { return alive_; }

 private:
  [[gnu::noinline]] void renew() {
    if (alive_.use_count() > 1) *std::exchange(alive_, Witness::make(true)) = false;
  }

  Witness alive_ = Witness::make(true);
};

}  // namespace tessera::detail
