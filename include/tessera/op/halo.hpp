#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include <tessera/array/distribution.hpp>
#include <tessera/array/halo_exchange.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/op/implicit_communication.hpp>
#include <tessera/op/shard.hpp>
#include <tessera/op/typed_op.hpp>

namespace tessera::kit {

/// For an op that reads around each element, such as a convolution, along axes that may be split. It gives each rank
/// the window of the operand that its part of the result is made from. Only what other ranks hold of that is sent.
///
/// The op names those axes as `halo_axes`, makes a `Halo` in `forward`, and keeps it for `backward`. All ranks do so,
/// even those with empty shards.
class Halo {
 public:
  /// Of no operand.
  Halo() = default;

  /// Fetches this rank's halo of `x`. `reads(axis, outputs)` gives the `Range` of `x` that a `Range` of `y` is made
  /// from, both in global indices. It is asked only about those of the `axes` that are split among several ranks. It
  /// may reach past the ends, where the window has zeros, or else wraps around by that axis's entry in `periods`.
  template <class D, class T, class F, class Y, std::invocable<int, Range> Reads>
  Halo(std::string_view op, const Y& y, const Shard<D, T, F>& x, unsigned axes, const Reads& reads,
       const Dims& periods = Dims::filled(F::axes, 0)) {
    fetch(op, array_ptr_of(y)->distribution(), *array_ptr_of(x), axes, reads, periods);
  }

  /// Whether the window was chosen by `reads` along `axis`. Along the other axes it is the shard.
  [[nodiscard]] bool cuts(int axis) const { return contains(cut_, axis); }
  /// Whether it was along any.
  [[nodiscard]] bool cuts() const { return cut_ != 0; }
  /// Of the window, in global indices. A rank that has no part of the result has an empty one.
  [[nodiscard]] Range range(int axis) const {
    return {window_.offset[axis], window_.offset[axis] + window_.shape[axis]};
  }

  /// The window, from `x` and the halo. It sends nothing, so save `x` for backward and call this again there.
  template <class D, class T, class F>
  [[nodiscard]] Shard<D, T, F> around(const Shard<D, T, F>& x) const {
    if (is_own_shard()) return x;
    static_cast<void>(x.data());  // Throws if it has been changed in place.
    const auto window = Shard<D, T, F>::empty(window_.shape.as_shape<F::axes>());
    exchange_->assemble(*array_ptr_of(window), *array_ptr_of(x));
    return window;
  }

  /// Has `write(dwindow)` write all of the window's gradient, and sums all ranks' into `dx`.
  template <class D, class T, class F, std::invocable<Shard<D, T, F>&> Write>
  void backward(Shard<D, T, F>& dx, const Write& write) const {
    auto dwindow = is_own_shard() ? dx : Shard<D, T, F>::empty(window_.shape.as_shape<F::axes>());
    const detail::ArrayPtr given = array_ptr_of(dwindow);
    write(dwindow);
    detail::keep_written("Halo::backward", *given, array_ptr_of(dwindow));
    if (exchange_) exchange_->return_gradient(*array_ptr_of(dx), *given);
  }

 private:
  [[nodiscard]] bool is_own_shard() const { return !exchange_ || exchange_->is_own_shard(); }

  [[gnu::noinline]] void fetch(std::string_view op, const detail::Distribution& result, const detail::Array& x,
                               unsigned axes, detail::HaloExchange::Reads reads, const Dims& periods) {
    const detail::Distribution& where = x.distribution();
    window_ = x.box;
    if (axes_splitting(where.sbp, axes) == 0) return;
    detail::check_reduction_allowed(op, where.sbp, axes, "fetching halos");
    for (int axis = 0; axis < where.shape.size(); ++axis) {
      if (!contains(axes, axis) || where.splitting(axis) == 0) continue;
      require(axis < result.shape.size() && result.splitting(axis) == where.splitting(axis), op, ": a Halo along axis ",
              axis, " of a ", where.sbp, " operand needs a result that is split there too, not ", result.sbp,
              ". Change the signature");
      if (where.mesh->size_along(where.splitting(axis)) > 1) cut_ |= detail::axis_bit(axis);
    }
    if (cut_ == 0) return;
    exchange_ = detail::Shared<const detail::HaloExchange>::make(op, x, result, cut_, reads, periods);
    window_ = exchange_->window();
  }

  detail::Box window_;
  AxisSet cut_ = 0;
  detail::Shared<const detail::HaloExchange> exchange_;
};

}  // namespace tessera::kit
