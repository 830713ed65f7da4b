#pragma once

#include <tessera/nn/module.hpp>
#include <tessera/ops/drop_path.hpp>
#include <tessera/ops/dropout.hpp>

namespace tessera::nn {

/// `dropout` while training, and nothing in evaluation.
template <DevicePolicy D>
class Dropout : public Module<D> {
 public:
  /// `p` is the chance that an element becomes 0.
  explicit Dropout(double p = 0.5) : p_(p) {}

  void describe(Members<D>& /*members*/) const override {}

  /// The mask does not depend on the layout of `x`.
  template <AnyTensor X>
  X operator()(const X& x) const {
    return dropout(x, {.p = p_, .training = this->is_training()});
  }

 private:
  double p_;
};

/// `drop_path` while training, and nothing in evaluation. Put it on a residual branch.
template <DevicePolicy D>
class DropPath : public Module<D> {
 public:
  /// `p` is the chance that a whole sample becomes 0.
  explicit DropPath(double p = 0) : p_(p) {
    require(p >= 0 && p <= 1, "DropPath: p is ", p, ". Give a chance from 0 to 1");
  }

  void describe(Members<D>& /*members*/) const override {}

  /// The same samples are dropped in any layout of `x`.
  template <AnyTensor X>
  OpResult<detail::DropPathFor<X>, X> operator()(const X& x) const {
    return drop_path(x, {.p = p_, .training = this->is_training()});
  }

 private:
  double p_;
};

}  // namespace tessera::nn
