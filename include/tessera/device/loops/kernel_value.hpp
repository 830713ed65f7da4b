#pragma once

#include <tessera/core/host_device.hpp>

namespace tessera::detail {

/// A value that an earlier kernel has left in the memory of device `D`, as a member of a later kernel. The host does
/// not wait for it.
template <class D, class T, bool Asynchronous = D::asynchronous>
class KernelValue {
 public:
  explicit KernelValue(const T* value) : address_(value) {}
  [[nodiscard]] TESSERA_HOST_DEVICE const T& get() const { return *address_; }

  void compare(const auto& note) const { note(address_); }

 private:
  const T* address_;
};

/// Read at once, so that loops over elements see a constant.
template <class D, class T>
class KernelValue<D, T, false> {
 public:
  explicit KernelValue(const T* value) : value_(*value) {}
  [[nodiscard]] TESSERA_HOST_DEVICE const T& get() const { return value_; }

 private:
  T value_;
};

/// The same for a factor. Null stands for 1.
template <class D>
class KernelFactor {
 public:
  explicit KernelFactor(const double* factor) : factor_(factor != nullptr ? factor : &one), given_(factor != nullptr) {}
  [[nodiscard]] TESSERA_HOST_DEVICE double get() const { return D::asynchronous && !given_ ? 1 : factor_.get(); }

  void compare(const auto& note) const { note(given_); }

 private:
  static constexpr double one = 1;
  KernelValue<D, double> factor_;
  bool given_;
};

}  // namespace tessera::detail
