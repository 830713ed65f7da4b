#pragma once

#include <tessera/nn/module.hpp>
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

}  // namespace tessera::nn
