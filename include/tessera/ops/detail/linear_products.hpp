#pragma once

#include <cstdint>

#include <tessera/array/array.hpp>
#include <tessera/device/gemm.hpp>
#include <tessera/op/context.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/ops/detail/bias.hpp>

namespace tessera::detail {

/// The shape of a linear layer's result.
template <int N, class... Bias>
Shape<N> linear_shape(Shape<N> x, const Shape<2>& weight, const Bias&... bias) {
  require(x[N - 1] == weight[1], "linear: the input ", x, " has ", x[N - 1], " features, but the weight ", weight,
          " takes ", weight[1]);
  (check_bias("linear", bias, weight), ...);
  x[N - 1] = weight[0];
  return x;
}

/// The products of a linear layer on dense rows: x [rows, in] and weight [out, in] give y [rows, out].
template <class D, class T>
struct LinearProducts {
  std::int64_t rows = 0;
  std::int64_t in = 0;
  std::int64_t out = 0;

  LinearProducts() = default;
  template <int N>
  LinearProducts(const Shape<N>& x, const Shape<2>& weight) : rows(1), in(weight[1]), out(weight[0]) {
    for (int axis = 0; axis < N - 1; ++axis) rows *= x[axis];
  }

  [[nodiscard]] GemmShape for_result() const { return {rows, out, in, false, true}; }
  [[nodiscard]] GemmShape for_input() const { return {rows, in, out, false, false}; }
  [[nodiscard]] GemmShape for_weight() const { return {out, in, rows, true, false}; }

  void forward(const T* x, const T* weight, const T* bias, T* y) const {
    Gemm<D>::template run<T>(for_result(), x, weight, bias, y);
  }

  /// Writes `dx` if it is set, or else adds to `sum`, which is an `OpContext::gradient_sum`.
  void input_gradient(const T* dy, const T* weight, T* dx, const Array* sum) const {
    write_or_add(for_input(), dy, weight, dx, sum);
  }

  /// The same for the weight, and the bias's gradient unless `dbias` is null.
  void parameter_gradients(const T* dy, const T* x, T* dweight, const Array* sum, T* dbias) const {
    if constexpr (GemmSumsRows<D>) {
      if (dweight != nullptr && dbias != nullptr && in > 0)
        return Gemm<D>::template run_with_row_sums<T>(for_weight(), dy, x, dweight, dbias);
    }
    write_or_add(for_weight(), dy, x, dweight, sum);
    if (dbias == nullptr) return;
    reduce_elements<ReduceOp::sum>(Identity{}, Strided<D, T*>({1, out}, {dbias, {0, 1}}),
                                   Strided<D, const T*>({rows, out}, {dy, {out, 1}}));
  }

 private:
  static void write_or_add(const GemmShape& shape, const T* a, const T* b, T* c, [[maybe_unused]] const Array* sum) {
    if (c != nullptr) Gemm<D>::template run<T>(shape, a, b, nullptr, c);
    if constexpr (GemmFuses<D>) {
      if (sum == nullptr) return;
      if (sum->elements().wide != nullptr) return Gemm<D>::add(shape, a, b, static_cast<T*>(sum->data()));
      Gemm<D>::add(shape, a, b, static_cast<Wide<T>*>(sum->data()));
    }
  }
};

/// Where a bias's gradient is to be summed, or null. It zeroes that of a bias which this rank did not add.
template <class T, class... Bias>
T* bias_gradient_to_sum([[maybe_unused]] const OpContext& context, Bias&... dbias) {
  if (context.is_first_summand()) return const_cast<T*>(data_or_null<T>(dbias...));
  ((dbias ? zero(dbias) : void()), ...);
  return nullptr;
}

}  // namespace tessera::detail
