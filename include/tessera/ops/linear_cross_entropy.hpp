#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <utility>

#include <tessera/device/gemm.hpp>
#include <tessera/ops/detail/cross_entropy_kernels.hpp>
#include <tessera/ops/detail/labels.hpp>
#include <tessera/ops/reduction.hpp>
#include <tessera/ops/softmax.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `linear_cross_entropy`.
struct LinearCrossEntropyOptions {
  /// Samples with this label add nothing, and do not count in a mean.
  std::int64_t ignore_index = -100;
  /// The classes whose logits exist at one time. By default those take about 16 MB on the `Cpu`, and 256 MB on a GPU.
  std::optional<std::int64_t> chunk{};
};

namespace detail {

/// `logits` are [samples, the classes that `targets` holds].
template <class W>
struct PickInChunk {
  Targets<W> targets;
  const std::int64_t* labels;
  const W* logits;
  W* picked;

  TESSERA_HOST_DEVICE void operator()(std::int64_t sample) const {
    const std::int64_t column = targets.column(labels[sample]);
    if (column >= 0) picked[sample] = logits[sample * (targets.held.end - targets.held.begin) + column];
  }
};

template <class W>
struct SubtractHit {
  SampleSlopes<W, W> slopes;
  W* dlogits;

  TESSERA_HOST_DEVICE void operator()(std::int64_t sample) const {
    const RowSlope<W> slope = slopes(sample);
    const Range held = slopes.targets.held;
    if (slope.column >= 0) dlogits[sample * (held.end - held.begin) + slope.column] -= slope.hit;
  }
};

/// The gradient of a sample's own loss by one of its features: the expected row of the weight, less the label's.
template <class T>
struct FeatureSlope {
  using W = Wide<T>;
  Targets<W> targets;
  const T* weight;
  std::int64_t width;

  TESSERA_HOST_DEVICE W operator()(W sum, W share, std::int64_t label, std::int64_t feature) const {
    const std::int64_t row = targets.column(label);
    return sum * share - (row >= 0 ? widen(weight[row * width + feature]) : W{0});
  }
};

struct Decay {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W sum, W factor) const {
    return sum * factor;
  }
};

struct ShareOfTotal {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W own, W largest, W total) const {
    return std::exp(own - largest) / total;
  }
};

template <class W>
struct WeighSlope {
  std::int64_t ignored;
  const double* count;

  TESSERA_HOST_DEVICE W operator()(W slope, W dy, std::int64_t label) const {
    return label == ignored ? W{0} : slope * (dy / static_cast<W>(*count));
  }
};

/// It walks through the classes with a running softmax, as attention does through its keys. Forward also sums the rows
/// of the weight by their probabilities, which is nearly the gradient of the features. So only the weight's gradient
/// needs the logits again. With split classes the ranks exchange two numbers a sample, and the result is a partial sum.
template <Reduction R, class D, class T, int N>
class LinearCrossEntropy {
  static_assert(N >= 2, "linear_cross_entropy needs features [..., width]. Use unsqueeze<0>(x) for one sample.");
  using W = Wide<T>;
  template <class E, int Axes>
  using Of = Shard<D, E, Contiguous<Axes>>;
  using X = Of<T, N>;
  using Weight = Of<T, 2>;
  using Labels = Of<std::int64_t, N - 1>;
  using Y = Of<W, R == Reduction::none ? N - 1 : 0>;
  using Matrix = Of<W, 2>;

 public:
  static constexpr std::string_view name = "linear_cross_entropy";
  static constexpr bool floating_only = true;
  static constexpr AxisSet reduces_across = R == Reduction::mean ? ~AxisSet{0} : 0;
  static constexpr bool reduces_in_backward = false;

  explicit LinearCrossEntropy(const LinearCrossEntropyOptions& options) : options_(options) {
    require(options.chunk.value_or(1) > 0, name, ": the chunk is ", options.chunk.value_or(1), ". Give 1 or more");
  }

  static constexpr Signatures<3> signatures() {
    check_label_reduction<R>();
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    Signatures<3> list;
    for (int axis = 0; axis < N - 1; ++axis)
      list.add({split(axis), broadcast, split(axis)}, R == Reduction::none ? split(axis) : partial_sum);
    return list.add({broadcast, split(0), broadcast}, partial_sum);
  }

  static Shape<Y::axes> shape(const Shape<N>& x, const Shape<2>& weight, const Shape<N - 1>& labels) {
    require(x[N - 1] == weight[1], name, ": the input ", x, " has ", x[N - 1], " features, but the weight ", weight,
            " takes ", weight[1]);
    const Shape<N - 1> samples = Dims(x).as_shape<N - 1>();
    require(labels == samples, name, ": the input ", x, " needs labels ", samples, ", not ", labels);
    return Dims(labels).as_shape<Y::axes>();
  }

  void forward(const OpContext& context, Y& y, const X& x, const Weight& weight, const Labels& labels) {
    classes_ = weight.global_shape()[0];
    held_ = {weight.offset()[0], weight.offset()[0] + weight.shape()[0]};
    check_labels(name, labels, classes_, options_.ignore_index);
    rows_ = labels.size();
    width_ = weight.shape()[1];
    labels_ = reshaped<2>(labels, {rows_, 1});
    count_ = Of<double, 0>::empty({});
    if constexpr (R == Reduction::mean) {
      reduce_elements<ReduceOp::sum>(targets(held_), count_, labels_);
      context.all_reduce(ReduceOp::sum, count_, ~AxisSet{0});
    } else {
      map_elements(Constant<double>{1}, count_);
    }
    if (context.needs_gradient(0)) slopes_ = filled(width_, 0);
    if (context.needs_gradient(1)) x_ = x, weight_ = weight;

    const Matrix picked = measure(x, weight), own = largest_;
    const OpContext among_classes(name, array_ptr_of(weight)->distribution(), 0, 0);
    largest_ = Matrix::empty({rows_, 1});
    copy_into(largest_, own);
    among_classes.all_reduce(ReduceOp::max, largest_, axis_set(0));
    map_elements(Rebase{}, total_, total_, own, largest_);
    among_classes.all_reduce(ReduceOp::sum, total_, axis_set(0));
    reduce_elements<ReduceOp::sum>(SampleLoss<W>{targets(held_), count_.data()}, per_sample(y), labels_, picked,
                                   largest_, total_, picked);
    if (!slopes_) return;
    Matrix shares = Matrix::empty({rows_, 1});
    map_elements(ShareOfTotal{}, shares, own, largest_, total_);
    map_elements(FeatureSlope<T>{targets(held_), weight.data(), width_}, slopes_, slopes_, shares, labels_,
                 slopes_.positions(axis_set(1)));
  }

  [[nodiscard]] Of<double, 0> mean_count(const OpContext& /*context*/) const
    requires(R == Reduction::mean)
  {
    return count_;
  }

  void backward(const OpContext& /*context*/, const Y& dy, X& dx, Weight& dweight, Labels& /*none*/) const {
    if (dx)
      map_elements(WeighSlope<W>{options_.ignore_index, count_.data()}, reshaped<2>(dx, {rows_, width_}), slopes_,
                   per_sample(dy), labels_);
    if (!dweight) return;
    SampleSlopes<W, W> slopes{targets(held_), labels_.data(), largest_.data(),
                              total_.data(),  dy.data(),      R == Reduction::none ? 1 : 0,
                              count_.data(),  nullptr};
    Matrix gain = Matrix::empty({rows_, 1}), spread = Matrix::empty({rows_, 1});
    D::for_each(rows_, StoreSlopes<W, W>{slopes, gain.data(), spread.data()});
    for (Range some = chunk_from(held_.begin); some.size() > 0; some = chunk_from(some.end)) {
      Matrix dlogits = logits(x_, weight_, some);
      map_elements(LogitGradient{}, dlogits, dlogits, largest_, gain, spread);
      slopes.targets = targets(some);
      D::for_each(rows_, SubtractHit<W>{slopes, dlogits.data()});
      Gemm<D>::template run<T>({some.size(), width_, rows_, true}, narrowed(dlogits).data(), x_.data(), nullptr,
                               dweight.data() + start_of(some));
    }
  }

 private:
  [[nodiscard]] Targets<W> targets(Range held) const { return {nullptr, classes_, options_.ignore_index, held, 1, 0}; }
  [[nodiscard]] std::int64_t start_of(Range some) const { return (some.begin - held_.begin) * width_; }
  [[nodiscard]] Matrix per_sample(const Y& y) const { return reshaped<2>(y, {y.size(), 1}); }

  [[nodiscard]] Matrix filled(std::int64_t columns, W value) const {
    Matrix matrix = Matrix::empty({rows_, columns});
    map_elements(Constant<W>{value}, matrix);
    return matrix;
  }

  [[nodiscard]] Range chunk_from(std::int64_t first) const {
    constexpr std::int64_t room = D::asynchronous ? 1 << 26 : 1 << 22;
    const std::int64_t size = options_.chunk.value_or(round_up(ceil_div(room, std::max<std::int64_t>(rows_, 1)), 128));
    return {first, first + std::min(size, held_.end - first)};
  }

  [[nodiscard]] Matrix logits(const X& x, const Weight& weight, Range some) const {
    Matrix result = Matrix::empty({rows_, some.size()});
    Gemm<D>::run_batched({rows_, some.size(), width_, false, true}, {}, x.data(), weight.data() + start_of(some),
                         result.data());
    return result;
  }

  static Weight narrowed(const Matrix& wide) {
    if constexpr (Narrow<T>) {
      Weight narrow = Weight::empty(wide.shape());
      copy_into(narrow, wide);
      return narrow;
    } else {
      return wide;
    }
  }

  /// Over this rank's classes, finds each sample's largest logit and its sum of exp(logit - largest). If `slopes_` is
  /// set, it sums the weight's rows there with the same factors. Returns the logits of the labels.
  Matrix measure(const X& x, const Weight& weight) {
    Matrix picked = filled(1, 0), next = Matrix::empty({rows_, 1}), sums = Matrix::empty({rows_, 1});
    largest_ = filled(1, std::numeric_limits<W>::lowest());
    total_ = filled(1, 0);
    for (Range some = chunk_from(held_.begin); rows_ > 0 && some.size() > 0; some = chunk_from(some.end)) {
      Matrix values = logits(x, weight, some);
      D::for_each(rows_, PickInChunk<W>{targets(some), labels_.data(), values.data(), picked.data()});
      reduce_elements<ReduceOp::max>(Identity{}, next, values);
      map_elements(Combine<ReduceOp::max, W>{}, next, next, largest_);
      map_elements(ShiftedExp{}, values, values, next);
      reduce_elements<ReduceOp::sum>(Identity{}, sums, values);
      map_elements(Rebase{}, total_, total_, largest_, next);
      map_elements(Combine<ReduceOp::sum, W>{}, total_, total_, sums);
      if (slopes_) {
        map_elements(ShiftedExp{}, sums, largest_, next);
        map_elements(Decay{}, slopes_, slopes_, sums);
        Gemm<D>::run_batched({rows_, width_, some.size()}, {.accumulate = true}, narrowed(values).data(),
                             weight.data() + start_of(some), slopes_.data());
      }
      std::swap(largest_, next);
    }
    return picked;
  }

  LinearCrossEntropyOptions options_;
  std::int64_t classes_ = 0, rows_ = 0, width_ = 0;
  Range held_{};
  X x_;
  Weight weight_;
  Of<std::int64_t, 2> labels_;
  Matrix largest_, total_, slopes_;
  Of<double, 0> count_;
};

template <Reduction R, class X>
using LinearCrossEntropyFor = LinearCrossEntropy<R, typename X::Device, typename X::Dtype, X::axes>;

}  // namespace detail

/// The cross-entropy of the logits `linear(x, weight)`, which exist only for a chunk of the classes at a time. `x` is
/// [..., width], `weight` [classes, width], and `labels` `int64_t` [...]. The samples or the classes may be split. The
/// loss of 16-bit operands is `float`, and a mean over no labels is 0.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor W, AnyTensor L>
OpResult<detail::LinearCrossEntropyFor<R, X>, X, W, L> linear_cross_entropy(
    const X& x, const W& weight, const L& labels, const LinearCrossEntropyOptions& options = {}) {
  return apply(detail::LinearCrossEntropyFor<R, X>(options), x, weight, labels);
}

}  // namespace tessera
