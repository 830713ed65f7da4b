#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <utility>

#include <tessera/device/gemm.hpp>
#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/terms.hpp>
#include <tessera/ops/detail/subscripts.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera::detail {

struct ProductOfTwo {
  template <class T>
  TESSERA_FORMULA T operator()(const T& a, const T& b) const {
    return a * b;
  }
};

/// Sums of products over lettered axes, on one device. It is compiled once for all equations, and goes to `Gemm` with
/// as few copies as the strides allow. A gradient is the same sum with other roles.
template <class D, class T>
class Contractor {
  static constexpr std::size_t max_letters = 2 * max_axes;
  using Letters = unsigned;  // A set of their numbers. A `Dims` is a list of them.

 public:
  /// Memory with a stride for each letter. Those of extent 1 in it are left out, which is how it broadcasts.
  struct Factor {
    T* first = nullptr;
    Letters letters = 0;
    std::array<std::int64_t, max_letters> strides{};
    std::int64_t size = 0;  ///< Of the shard, which a diagonal does not fill.
  };

  /// Numbers the letters of a shard. All shards come before `run`.
  template <class S>
  Factor add(Subscripts subscripts, const S& shard) {
    return add(subscripts, const_cast<T*>(shard.data()), shard.shape(), shard.strides());
  }

  /// `out` is the sum of `a` over the letters that it lacks.
  [[gnu::noinline]] void run(const Factor& out, const Factor& a) const {
    std::optional<Memory> memory;
    if (prepare(out, a.letters)) copy(out, summed(a, out.letters, memory));
  }

  /// The same for the products of `a` and `b`.
  [[gnu::noinline]] void run(const Factor& out, Factor a, Factor b) const {
    if (!prepare(out, a.letters | b.letters)) return;
    std::optional<Memory> of_a, of_b;
    a = summed(a, b.letters | out.letters, of_a);
    b = summed(b, a.letters | out.letters, of_b);
    const Letters inner = a.letters & b.letters & ~out.letters;
    if (inner == 0) {
      const Dims all = in_order(out, out.letters);
      D::map(shape(all), Vectorized<ProductOfTwo>{}, view<T>(out, all), view<const T>(a, all), view<const T>(b, all));
    } else if (a.letters == b.letters) {
      const Dims all = in_order(a, a.letters), kept = in_order(out, a.letters & ~inner);
      write(out, kept, [&](const Factor& c) {
        D::template reduce<ReduceOp::sum>(shape(all), Vectorized<ProductOfTwo>{}, view<T>(c, all), c.size,
                                          view<const T>(a, all), view<const T>(b, all));
      });
    } else {
      const Dims own = in_order(out, a.letters ^ b.letters);
      if (contains(a.letters, static_cast<int>(own[own.size() - 1]))) std::swap(a, b);  // Columns are innermost.
      multiply(out, a, b, inner);
    }
  }

 private:
  using Memory = Scratch<D, T>;

  [[gnu::noinline]] Factor add(Subscripts subscripts, T* first, const Dims& extents, const Dims& strides) {
    Factor factor{first, 0, {}, extents.product()};
    for (int axis = 0; axis < extents.size(); ++axis) {
      if (extents[axis] == 1) continue;
      std::size_t number = 0;
      while (names_[number] != 0 && names_[number] != letter_at(subscripts, axis)) ++number;
      names_[number] = letter_at(subscripts, axis), extents_[number] = extents[axis];
      factor.letters |= 1U << number, factor.strides[number] += strides[axis];
    }
    return factor;
  }

  [[nodiscard]] static Dims in_order(const Factor& of, Letters letters) {
    Dims list;
    for (int number = 0; letters >> number != 0; ++number) {
      if (!contains(letters, number)) continue;
      list.push_back(number);
      for (int i = list.size() - 1; i > 0 && of.strides[list[i - 1]] < of.strides[list[i]]; --i)
        std::swap(list[i - 1], list[i]);
    }
    return list;
  }

  [[nodiscard]] static Dims joined(std::initializer_list<Dims> lists) {
    Dims all;
    for (const Dims& list : lists)
      for (const std::int64_t number : list) all.push_back(number);
    return all;
  }

  [[nodiscard]] Dims shape(const Dims& list) const {
    Dims extents;
    for (const std::int64_t each : list) extents.push_back(extents_[each]);
    return extents;
  }

  template <class Cell>
  [[nodiscard]] static View<Cell*> view(const Factor& of, const Dims& list) {
    Dims strides;
    for (const std::int64_t each : list) strides.push_back(of.strides[each]);
    return {of.first, strides};
  }

  /// Row-major in the order of `list`, in new `memory` if that is given.
  [[nodiscard]] Factor dense(const Dims& list, std::optional<Memory>* memory = nullptr) const {
    Factor factor{.size = 1};
    for (int i = list.size() - 1; i >= 0; factor.size *= extents_[list[i--]])
      factor.letters |= 1U << list[i], factor.strides[list[i]] = factor.size;
    if (memory != nullptr) factor.first = memory->emplace(factor.size).data();
    return factor;
  }

  [[nodiscard]] bool lies_as(const Factor& factor, const Dims& list) const {
    return factor.strides == dense(list).strides;
  }

  /// Zeroes what no term will reach, and tells whether there are any terms.
  [[nodiscard]] bool prepare(const Factor& out, Letters read) const {
    bool any = out.size > 0;
    for (int number = 0; read >> number != 0; ++number) any = any && (!contains(read, number) || extents_[number] > 0);
    if (!any || shape(in_order(out, out.letters)).product() < out.size) elements_of<D, T>.zero(out.first, out.size);
    return any;
  }

  void copy(const Factor& to, const Factor& from) const {
    const Dims all = in_order(to, to.letters);
    D::map(shape(all), Identity{}, view<T>(to, all), view<const T>(from, all));
  }

  [[nodiscard]] Factor summed(const Factor& x, Letters kept, std::optional<Memory>& memory) const {
    if ((x.letters & ~kept) == 0) return x;
    const Dims all = in_order(x, x.letters);
    const Factor sums = dense(in_order(x, x.letters & kept), &memory);
    D::template reduce<ReduceOp::sum>(shape(all), Element{}, view<T>(sums, all), sums.size, view<const T>(x, all));
    return sums;
  }

  /// Calls `compute` with memory that is dense in the order of `list`, whose values end up in `out`.
  template <class Compute>
  void write(const Factor& out, const Dims& list, const Compute& compute) const {
    std::optional<Memory> memory;
    Factor c = dense(list, lies_as(out, list) ? nullptr : &memory);
    if (!memory) c.first = out.first;
    compute(c);
    if (memory) copy(out, c);
  }

  /// Makes `x` a batch of matrices, and tells whether they are stored transposed.
  bool as_matrices(Factor& x, const Dims& batch, const Dims& rows, const Dims& columns,
                   std::optional<Memory>& memory) const {
    const Dims plain = joined({batch, rows, columns}), transposed = joined({batch, columns, rows});
    if (lies_as(x, plain)) return false;
    if (lies_as(x, transposed)) return true;
    const bool flips = rows.size() > 0 && x.strides[rows[rows.size() - 1]] == 1;  // The copy keeps its rows dense.
    const Factor packed = dense(flips ? transposed : plain, &memory);
    copy(packed, x);
    x = packed;
    return flips;
  }

  void multiply(const Factor& out, Factor a, Factor b, Letters inner) const {
    const Letters shared = a.letters & b.letters & ~inner;
    Letters outer = shared;
    if (shared == 0 && a.letters != inner) {  // One matrix `a` can meet a batch of `b` where that lies.
      for (const std::int64_t number : in_order(out, a.letters ^ b.letters)) {
        if (contains(a.letters, static_cast<int>(number))) break;
        outer |= 1U << number;
      }
    }
    const Dims batch = in_order(out, outer), m = in_order(out, a.letters & ~b.letters),
               n = in_order(out, b.letters & ~a.letters & ~outer);
    const Dims k = in_order(a.size > b.size ? a : b, inner);
    std::optional<Memory> of_a, of_b;
    const GemmShape sizes{shape(m).product(), shape(n).product(), shape(k).product(),
                          as_matrices(a, in_order(out, shared), m, k, of_a), as_matrices(b, batch, k, n, of_b)};
    const GemmBatch steps{shape(batch).product(), shared != 0 ? sizes.m * sizes.k : 0, sizes.k * sizes.n,
                          sizes.m * sizes.n};
    write(out, joined({batch, m, n}), [&](const Factor& c) {
      if (outer == 0) return Gemm<D>::template run<T>(sizes, a.first, b.first, nullptr, c.first);
      Gemm<D>::template run_batched<T>(sizes, steps, a.first, b.first, c.first);
    });
  }

  std::array<char, max_letters> names_{};
  std::array<std::int64_t, max_letters> extents_{};
};

}  // namespace tessera::detail
