#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include <tessera/device/loops/terms.hpp>
#include <tessera/device/loops/vector_math.hpp>
#include <tessera/device/softmax.hpp>
#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// `softmax` and `log_softmax` are y = output(x - largest, scale(total)), where total sums exp(x - largest), and
/// dx = gradient(dy, y, the sum of term(dy, y)).
template <bool Log>
struct SoftmaxKernels {
  struct Scale {
    template <class T>
    TESSERA_HOST_DEVICE T operator()(T total) const {
      return Log ? std::log(total) : 1 / total;
    }
  };
  struct Output {
    template <class T>
    TESSERA_HOST_DEVICE T operator()(T x, T largest, T scale) const {
      return Log ? (x - largest) - scale : std::exp(x - largest) * scale;
    }
    template <class V>
    [[gnu::always_inline]] void lanes(V& y, const V& x, const V& largest, const V& scale) const {
      if constexpr (Log) {
        y = (x - largest) - scale;
      } else {
        exp_nonpositive(y, x - largest);
        y *= scale;
      }
    }
  };
  struct Term {
    template <class T>
    TESSERA_HOST_DEVICE T operator()(T dy, T y) const {
      return Log ? dy : dy * y;
    }
    template <class V>
    [[gnu::always_inline]] void lanes(V& term, const V& dy, const V& y) const {
      term = Log ? dy : dy * y;
    }
  };
  struct Gradient {
    template <class T>
    TESSERA_HOST_DEVICE T operator()(T dy, T y, T sum) const {
      return Log ? dy - std::exp(y) * sum : y * (dy - sum);
    }
    template <class V>
    [[gnu::always_inline]] void lanes(V& dx, const V& dy, const V& y, const V& sum) const {
      if constexpr (Log) {
        exp_nonpositive(dx, y);
        dx = dy - dx * sum;
      } else {
        dx = y * (dy - sum);
      }
    }
  };
};

/// Along a split axis the ranks exchange one value a row, and the operand is never gathered.
template <class D, class T, class F, int Axis, bool Log>
class Softmax {
  using X = Shard<D, T, F>;
  using Rows = Shard<D, Wide<T>, F>;
  using Kernels = SoftmaxKernels<Log>;

 public:
  static constexpr std::string_view name = Log ? "log_softmax" : "softmax";
  static constexpr bool floating_only = true;
  static constexpr AxisSet reduces_across = axis_set(Axis);

  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({F::axes}); }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x) const { return x; }

  void forward(const OpContext& context, X& y, const X& x) {
    y_ = y;
    if constexpr (SoftmaxRows<D>::exists) {
      if (const std::int64_t rows = whole_rows(context, x); rows > 0)
        return SoftmaxRows<D>::template forward<Kernels>(rows, x.shape()[Axis], x.data(), y.data());
    }
    const Rows largest = along_rows<ReduceOp::max>(context, Element{}, x);
    Rows scale = along_rows<ReduceOp::sum>(context, ShiftedExp{}, x, largest);
    map_elements(typename Kernels::Scale{}, scale, scale);
    map_elements(typename Kernels::Output{}, y, x, largest, scale);
  }

  void backward(const OpContext& context, const X& dy, X& dx) const {
    if constexpr (SoftmaxRows<D>::exists) {
      if (const std::int64_t rows = whole_rows(context, dy); rows > 0)
        return SoftmaxRows<D>::template backward<Kernels>(rows, dy.shape()[Axis], dy.data(), y_.data(), dx.data());
    }
    const Rows sum = along_rows<ReduceOp::sum>(context, typename Kernels::Term{}, dy, y_);
    map_elements(typename Kernels::Gradient{}, dx, dy, y_, sum);
  }

 private:
  /// The number of dense rows along the axis, or 0 unless the device's kernels for those serve.
  static std::int64_t whole_rows(const OpContext& context, const X& x) {
    if (x.size() == 0 || x.strides()[Axis] != 1 || context.ranks_splitting(reduces_across) > 1) return 0;
    Rows nothing;
    context.all_reduce(ReduceOp::max, nothing, reduces_across);  // What is refused on many ranks is on one too.
    const std::int64_t rows = x.size() / x.shape()[Axis];
    return SoftmaxRows<D>::suits(rows, x.shape()[Axis]) ? rows : 0;
  }

  template <ReduceOp Op, class Kernel, class... Others>
  static Rows along_rows(const OpContext& context, const Kernel& kernel, const X& x, const Others&... others) {
    Shape<F::axes> shape = x.shape();
    shape[Axis] = 1;
    Rows rows = Rows::empty(shape);
    reduce_elements<Op>(kernel, rows, x, others...);
    context.all_reduce(Op, rows, axis_set(Axis));
    return rows;
  }

  X y_;
};

template <class X, int Axis, bool Log>
using SoftmaxFor = Softmax<typename X::Device, typename X::Dtype, typename X::Format, axis_of<Axis, X::axes>, Log>;

}  // namespace detail

/// `exp(x)` over its sum along `Axis`. If that axis is split it stays so, and the ranks exchange two values a row.
template <int Axis, AnyTensor X>
OpResult<detail::SoftmaxFor<X, Axis, false>, X> softmax(const X& x) {
  return apply(detail::SoftmaxFor<X, Axis, false>{}, x);
}

/// The logarithm of `softmax`, accurate even where that underflows.
template <int Axis, AnyTensor X>
OpResult<detail::SoftmaxFor<X, Axis, true>, X> log_softmax(const X& x) {
  return apply(detail::SoftmaxFor<X, Axis, true>{}, x);
}

}  // namespace tessera
