#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>

#include <tessera/core/dtype.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cpu/attention/head.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/gemm/widened.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// Threads take whole heads, so no sum depends on how many there are.
template <>
struct Attention<Cpu> {
  static constexpr bool is_tuned = true;

  template <FloatDtype T>
  static void forward(const AttentionShape& shape, const AttentionOperands<const T>& x, T* y);

  template <FloatDtype T>
  static void backward(const AttentionShape& shape, const AttentionOperands<const T>& x, const T* dy,
                       const AttentionOperands<T>& dx);

 private:
  static std::int64_t size(const AttentionShape& shape, std::int64_t tokens) {
    return shape.batch * shape.strides(tokens)[0];
  }

  template <class T>
  struct WideOperands {
    tiled::WideInput<T> query, key, value;

    WideOperands(const AttentionShape& shape, const AttentionOperands<const T>& x)
        : query(x.query, size(shape, shape.queries)),
          key(x.key, size(shape, shape.keys)),
          value(x.value, size(shape, shape.keys)) {}
    [[nodiscard]] AttentionOperands<const Wide<T>> operands() const { return {query.data(), key.data(), value.data()}; }
  };

  /// Where a head starts among the queries, the keys and the weights.
  struct Start {
    std::int64_t query;
    std::int64_t key;
    std::int64_t position;

    template <class T>
    [[nodiscard]] AttentionOperands<T> in(const AttentionOperands<T>& all) const {
      return {all.query + query, all.key + key, all.value + key};
    }
  };

  template <class W>
  static void for_each_head(const AttentionShape& shape, FunctionRef<void(attention::Head<W>&, const Start&)> body) {
    const std::int64_t tasks = shape.batch * shape.heads;
    std::deque<attention::Head<W>> workers;
    while (std::ssize(workers) < std::min<std::int64_t>(thread_count(), tasks)) workers.emplace_back(shape);
    parallel_tasks(tasks, [&](std::int64_t task, int thread) {
      const std::int64_t sample = task / shape.heads, head = task % shape.heads;
      const Dims index{sample, head, 0, 0};
      body(workers[static_cast<std::size_t>(thread)],
           {dot(index, shape.strides(shape.queries)), dot(index, shape.strides(shape.keys)),
            shape.dropout.first + sample * shape.dropout.batch_stride + head * shape.queries * shape.keys});
    });
  }
};

template <FloatDtype T>
void Attention<Cpu>::forward(const AttentionShape& shape, const AttentionOperands<const T>& x, T* y) {
  const WideOperands<T> wide(shape, x);
  tiled::write_wide(y, size(shape, shape.queries), [&](Wide<T>* wide_y) {
    for_each_head<Wide<T>>(shape, [&](attention::Head<Wide<T>>& head, const Start& at) {
      head.forward(at.in(wide.operands()), wide_y + at.query, at.position);
    });
  });
}

template <FloatDtype T>
void Attention<Cpu>::backward(const AttentionShape& shape, const AttentionOperands<const T>& x, const T* dy,
                              const AttentionOperands<T>& dx) {
  using W = Wide<T>;
  const WideOperands<T> wide(shape, x);
  const tiled::WideInput<T> wide_dy(dy, size(shape, shape.queries));
  tiled::write_wide(dx.query, size(shape, shape.queries), [&](W* dquery) {
    tiled::write_wide(dx.key, size(shape, shape.keys), [&](W* dkey) {
      tiled::write_wide(dx.value, size(shape, shape.keys), [&](W* dvalue) {
        const AttentionOperands<W> gradients{dquery, dkey, dvalue};
        for_each_head<W>(shape, [&](attention::Head<W>& head, const Start& at) {
          head.backward(at.in(wide.operands()), wide_dy.data() + at.query, at.in(gradients), at.position);
        });
      });
    });
  });
}

TESSERA_COMPILE_ONCE(Attention<Cpu>::forward)
TESSERA_COMPILE_ONCE(Attention<Cpu>::backward)

}  // namespace tessera::detail
