// Everyday ops at typical sizes. everyday.py times the same rows in PyTorch, under the same names.
// Prints "case<TAB>median milliseconds".
#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <string>

#include <tessera/tessera.hpp>

#include "timing.hpp"

using namespace tessera;

template <int N, class T = float, class Format = Contiguous<N>>
using Of = Tensor<Cpu, T, Format, Local>;

/// Uniform on [0, 1).
template <class... Extents>
auto floats(Extents... extents) {
  return rand<Of<sizeof...(Extents)>>({extents...});
}

/// Uniform from 0 up to `bound`.
template <class... Extents>
auto integers(int bound, Extents... extents) {
  return cast<std::int64_t>(floats(extents...) * (bound - 0.5));
}

struct Table {
  int rounds = 9;
  std::string only;

  /// Times `op(operands...)`.
  void row(const std::string& name, const auto& op, auto... operands) const {
    if (name.find(only) == std::string::npos) return;
    const double seconds = benchmark::median_seconds({[&] { op(operands...); }}, rounds)[0];
    std::printf("%s\t%.4f\n", name.c_str(), 1e3 * seconds);
  }

  /// Times `op(x, others...)` and the gradient of `x`.
  void both_ways(const std::string& name, const auto& op, auto x, auto... others) const {
    if (name.find(only) == std::string::npos) return;
    const auto dy = full_like(op(x, others...), 0.5);
    x = detach(x);  // Other rows share the caller's tensor.
    x.set_requires_grad(true);
    row(name, [&] {
      backward(op(x, others...), dy);
      x.zero_grad();
    });
  }
};

void shapes(const Table& table) {
  const auto map = floats(8, 56, 56, 96);
  const auto heads = floats(8, 12, 256, 64);
  const auto matrix = floats(1024, 1024);
  table.row("`permute` of heads, [8, 12, 256, 64]", [](auto x) { return permute<0, 2, 1, 3>(x); }, heads);
  table.row("`permute` of a matrix, [1024, 1024]", [](auto x) { return permute<1, 0>(x); }, matrix);
  table.row("`roll`, [8, 56, 56, 96]", [](auto x) { return roll<1, 2>(x, {-3, -3}); }, map);
  table.row("`flip` of columns, [1024, 1024]", [](auto x) { return flip<1>(x); }, matrix);
  table.both_ways(
      "`expand` and backward, [197, 768] to 8", [](auto x) { return expand(x, {8, -1, -1}); }, floats(197, 768));
  table.row("`repeat`, [1024, 1024] 2 x 2 times", [](auto x) { return repeat(x, {2, 2}); }, matrix);
  table.row("`repeat_interleave` of heads, [8, 12, 256, 64]", [](auto x) { return repeat_interleave<1>(x, 2); }, heads);
  table.row("`chunk`, [8, 56, 56, 96] in 3", [](auto x) { return chunk<3>(x, 3); }, map);
  table.row("`tril`, [1024, 1024]", [](auto x) { return tril(x); }, matrix);
  table.row("`meshgrid`, 1024 x 1024", [](auto x) { return meshgrid(x, x); }, floats(1024));
  table.row("`pixel_shuffle`, [8, 64, 64, 64]", [](auto x) { return pixel_shuffle(x, 2); }, floats(8, 64, 64, 64));
}

void indexing(const Table& table) {
  const auto matrix = floats(1024, 1024);
  const auto mask = floats(1024, 1024) > 0.5;
  const auto index = integers(1024, 1024, 1024);
  const auto corners = floats(4000, 2);
  table.row("`masked_fill`, [1024, 1024]", [](auto x, auto m) { return masked_fill(x, m, -1); }, matrix, mask);
  table.row("`where` of two numbers, [1024, 1024]", [](auto m) { return where(m, 0.0, -1.0); }, mask);
  table.row(
      "`copy_slice_`, half of [1024, 1024]", [](auto x, auto y) { copy_slice_<1>(x, 256, y); }, clone(matrix),
      floats(1024, 512));
  table.row("`one_hot`, 1024 of 1000 classes", [](auto x) { return one_hot(x, 1000); }, integers(1000, 1024));
  table.row("`masked_select`, half of [1024, 1024]", [](auto x, auto m) { return masked_select(x, m); }, matrix, mask);
  table.row("`nonzero`, half of [1024, 1024]", [](auto m) { return nonzero(m); }, mask);
  table.row("`scatter`, [1024, 1024]", [](auto x, auto i) { return scatter<1>(x, i, x); }, matrix, index);
  table.row(
      "`scatter_add` along rows, [1024, 1024]", [](auto x, auto i) { return scatter_add<1>(x, i, x); }, matrix, index);
  table.row(
      "`scatter_add` along columns, [1024, 1024]", [](auto x, auto i) { return scatter_add<0>(x, i, x); }, matrix,
      index);
  table.row(
      "`index_add`, 1024 rows of 1024", [](auto x, auto i) { return index_add<0>(x, i, x); }, matrix,
      integers(1024, 1024));
  table.row(
      "`index_put_`, 2^18 elements of [1024, 1024]", [](auto x, auto i, auto j, auto y) { index_put_(x, {i, j}, y); },
      clone(matrix), integers(1024, 1 << 18), integers(1024, 1 << 18), floats(1 << 18));
  table.row("`sort`, 1024 rows of 1024", [](auto x) { return sort(x); }, matrix);
  table.row("`sort`, 2^14 rows of 64", [](auto x) { return sort(x); }, floats(1 << 14, 64));
  table.row("`argsort`, one row of 2^20", [](auto x) { return argsort(x); }, floats(1 << 20));
  table.row("`topk`, 50 of 50,257 in 8 rows", [](auto x) { return topk<1>(x, 50); }, floats(8, 50257));
  table.row("`topk`, 5 of 1024 in 1024 rows", [](auto x) { return topk<1>(x, 5); }, matrix);
  table.row("`topk`, 2 of 8 in 2^14 rows", [](auto x) { return topk<1>(x, 2); }, floats(1 << 14, 8));
  table.row(
      "`searchsorted`, 2^18 values in 1024", [](auto s, auto x) { return searchsorted(s, x); },
      sort(floats(1024)).values, floats(1 << 18));
  table.row("`bincount`, 2^20 values in 1000 bins", [](auto x) { return bincount(x); }, integers(1000, 1 << 20));
  table.row(
      "`batched_nms`, 4000 boxes of 80 classes", [](auto b, auto s, auto c) { return batched_nms(b, s, c, 0.5); },
      cat<1>(corners, corners + 0.2), floats(4000), integers(80, 4000));
}

void maths(const Table& table) {
  const auto matrix = floats(1024, 1024);
  const auto other = floats(1024, 1024) + 0.125;
  const auto near_one = floats(1024, 1024) / 8 + 0.9375;
  table.row("`exp2`, [1024, 1024]", [](auto x) { return exp2(x); }, matrix);
  table.row("`expm1`, [1024, 1024]", [](auto x) { return expm1(x); }, matrix);
  table.row("`log2`, [1024, 1024]", [](auto x) { return log2(x); }, matrix);
  table.row("`log10`, [1024, 1024]", [](auto x) { return log10(x); }, matrix);
  table.row("`tan`, [1024, 1024]", [](auto x) { return tan(x); }, matrix);
  table.row("`asin`, [1024, 1024]", [](auto x) { return asin(x); }, matrix);
  table.row("`acos`, [1024, 1024]", [](auto x) { return acos(x); }, matrix);
  table.row("`atan`, [1024, 1024]", [](auto x) { return atan(x); }, matrix);
  table.row("`sinh`, [1024, 1024]", [](auto x) { return sinh(x); }, matrix);
  table.row("`cosh`, [1024, 1024]", [](auto x) { return cosh(x); }, matrix);
  table.row("`asinh`, [1024, 1024]", [](auto x) { return asinh(x); }, matrix);
  table.row("`atanh`, [1024, 1024]", [](auto x) { return atanh(x); }, matrix);
  table.row("`erfc`, [1024, 1024]", [](auto x) { return erfc(x); }, matrix);
  table.row("`trunc`, [1024, 1024]", [](auto x) { return trunc(x); }, matrix);
  table.row("`isnan`, [1024, 1024]", [](auto x) { return isnan(x); }, matrix);
  table.row("`isfinite`, [1024, 1024]", [](auto x) { return isfinite(x); }, matrix);
  table.row("`acosh`, [1024, 1024]", [](auto x) { return acosh(x); }, matrix + 1);
  table.row("`atan2`, [1024, 1024]", [](auto x, auto y) { return atan2(x, y); }, matrix, other);
  table.row("`logaddexp`, [1024, 1024]", [](auto x, auto y) { return logaddexp(x, y); }, matrix, other);
  table.row("`remainder`, [1024, 1024]", [](auto x, auto y) { return remainder(x, y); }, matrix, other);
  table.row("`floor_divide`, [1024, 1024]", [](auto x, auto y) { return floor_divide(x, y); }, matrix, other);
  table.row("`lerp`, [1024, 1024]", [](auto x, auto y) { return lerp(x, y, 0.25); }, matrix, other);
  table.row("`cumsum` of rows, [1024, 1024]", [](auto x) { return cumsum<1>(x); }, matrix);
  table.row("`cumsum` of columns, [1024, 1024]", [](auto x) { return cumsum<0>(x); }, matrix);
  table.both_ways("`cumprod` and backward, [1024, 1024]", [](auto x) { return cumprod<1>(x); }, near_one);
  table.row("`prod`, [1024, 1024]", [](auto x) { return prod<1>(x); }, near_one);
  table.row("`any`, [1024, 1024]", [](auto x) { return any<1>(x); }, matrix > 2);
  table.row("`var` of rows, [1024, 1024]", [](auto x) { return var<1>(x); }, matrix);
  table.both_ways("`stddev` of columns and backward, [1024, 1024]", [](auto x) { return stddev<0>(x); }, matrix);
  table.row("`norm`, [1024, 1024]", [](auto x) { return norm<1>(x); }, matrix);
  table.both_ways("`normalize` and backward, [1024, 1024]", [](auto x) { return normalize(x); }, matrix);
  table.row("`logsumexp`, [1024, 1024]", [](auto x) { return logsumexp<1>(x); }, matrix);
}

void products(const Table& table) {
  const auto matrix = floats(1024, 1024);
  const auto heads = floats(8, 12, 128, 64);
  table.both_ways(
      "`einsum` of scores and backward, [8, 12, 128, 64]",
      [](auto x, auto y) { return einsum<"bhqd,bhkd->bhqk">(x, y); }, heads, heads);
  table.row(
      "`einsum` with heads inside, [8, 12, 128, 64]", [](auto x, auto y) { return einsum<"bqhd,bkhd->bhqk">(x, y); },
      floats(8, 128, 12, 64), floats(8, 128, 12, 64));
  table.row(
      "`matmul` of a broadcast batch, [8, 12, 128, 64]", [](auto x, auto y) { return matmul(x, y); }, heads,
      floats(12, 64, 128));
  table.row("`matmul` by a vector, [1024, 1024]", [](auto x, auto y) { return matmul(x, y); }, matrix, floats(1024));
  table.row("`matmul` of a vector, [1024, 1024]", [](auto x, auto y) { return matmul(x, y); }, floats(1024), matrix);
}

void creation(const Table& table) {
  const auto matrix = floats(1024, 1024);
  table.row("`rand_like`, [1024, 1024]", [](auto x) { return rand_like(x); }, matrix);
  table.row("`randn_like`, [1024, 1024]", [](auto x) { return randn_like(x); }, matrix);
  table.row("`zeros_like`, [1024, 1024]", [](auto x) { return zeros_like(x); }, matrix);
  table.row("`bernoulli`, [1024, 1024]", [](auto x) { return bernoulli(x); }, matrix);
  table.row("`randint`, [1024, 1024]", []() { return randint<Of<2, std::int64_t>>({1024, 1024}, 0, 1000); });
  table.row("`randperm`, a million", []() { return randperm<Of<1, std::int64_t>>(1000000); });
  table.row("`linspace`, a million", []() { return linspace<Of<1>>(0, 1, 1000000); });
  table.row("`eye`, [1024, 1024]", []() { return eye<Of<2>>(1024); });
  table.row("`multinomial`, 1 of [8, 50257]", [](auto x) { return multinomial(x, 1); }, floats(8, 50257));
  table.row("`multinomial`, 16 of [1024, 1024]", [](auto x) { return multinomial(x, 16); }, matrix);
}

void activations_and_losses(const Table& table) {
  const auto matrix = floats(1024, 1024);
  const auto logits = floats(1024, 1024) * 16 - 8;
  table.both_ways("`softplus` and backward, [1024, 1024]", [](auto x) { return softplus(x); }, logits);
  table.both_ways("`log_sigmoid` and backward, [1024, 1024]", [](auto x) { return log_sigmoid(x); }, logits);
  table.both_ways("`elu` and backward, [1024, 1024]", [](auto x) { return elu(x); }, logits);
  table.both_ways("`relu6` and backward, [1024, 1024]", [](auto x) { return relu6(x); }, logits);
  table.both_ways("`hardswish` and backward, [1024, 1024]", [](auto x) { return hardswish(x); }, logits);
  table.both_ways("`hardsigmoid` and backward, [1024, 1024]", [](auto x) { return hardsigmoid(x); }, logits);
  table.both_ways("`mish` and backward, [1024, 1024]", [](auto x) { return mish(x); }, logits);
  table.both_ways(
      "`prelu` and backward, [8, 64, 56, 56]", [](auto x, auto y) { return prelu(x, y); }, floats(8, 64, 56, 56) - 0.5,
      floats(64));
  table.both_ways(
      "Binary cross-entropy and backward, [1024, 1024]",
      [](auto x, auto y) { return binary_cross_entropy_with_logits(x, y); }, logits, matrix);
  table.both_ways(
      "Soft `cross_entropy` and backward, [1024, 1024]", [](auto x, auto y) { return cross_entropy(x, y); }, logits,
      matrix);
  table.both_ways(
      "`nll_loss` and backward, [1024, 1024]", [](auto x, auto y) { return nll_loss(x, y); }, logits,
      integers(1024, 1024));
  table.both_ways(
      "`kl_div` and backward, [1024, 1024]", [](auto x, auto y) { return kl_div<Reduction::batchmean>(x, y); }, logits,
      matrix);
  table.both_ways("`l1_loss` and backward, [1024, 1024]", [](auto x, auto y) { return l1_loss(x, y); }, logits, matrix);
  table.both_ways(
      "`cosine_similarity` and backward, [1024, 1024]", [](auto x, auto y) { return cosine_similarity(x, y); }, logits,
      matrix);
}

/// Six elementwise ops.
struct Chain {
  template <class T>
  T operator()(const T& x, const T& gate, const T& shift) const {
    return tanh(x * sigmoid(gate) + shift) * x - gate;
  }
};

void fused(const Table& table) {
  const auto chain = [](auto x, auto gate, auto shift) { return fuse(Chain{}, x, gate, shift); };
  const auto x = floats(1024, 1024), gate = nn::parameter(floats(1024, 1024)),
             shift = nn::parameter(floats(1024, 1024));
  table.row("`fuse` of 6 ops beside `torch.compile`, [1024, 1024]", chain, x, detach(gate), detach(shift));
  table.both_ways(
      "The same `fuse` and all three gradients",
      [&](auto leaf, auto a, auto b) {
        a.zero_grad(), b.zero_grad();
        return chain(leaf, a, b);
      },
      x, gate, shift);
}

/// `format` names that of `X`.
template <class X>
void images(const Table& table, const std::string& format) {
  const auto maps = rand<X>({8, 128, 64, 64});
  const auto small = rand<X>({8, 64, 32, 32});
  const auto weight = nn::parameter(floats(128)), bias = nn::parameter(floats(128));
  const auto both_ways = [&](const std::string& op, const std::string& size, const auto& function, const X& x) {
    table.both_ways(op + " and backward, " + size + format, function, clone(x));
  };
  both_ways("`group_norm`", "[8, 128, 64, 64]", [&](auto x) { return group_norm(x, 32, weight, bias); }, maps);
  both_ways("`instance_norm`", "[8, 128, 64, 64]", [&](auto x) { return instance_norm(x, weight, bias); }, maps);
  both_ways("`adaptive_avg_pool2d`", "[8, 128, 64, 64] to 7", [](auto x) { return adaptive_avg_pool2d(x, 7); }, maps);
  both_ways("`adaptive_max_pool2d`", "[8, 128, 64, 64] to 7", [](auto x) { return adaptive_max_pool2d(x, 7); }, maps);
  const InterpolateOptions<2> twice{.scale_factor = 2, .mode = InterpolateMode::bicubic};
  both_ways("Bicubic `interpolate`", "[8, 64, 32, 32] to 64", [&](auto x) { return interpolate(x, twice); }, small);
  both_ways(
      "Circular `pad`", "[8, 64, 32, 32]", [](auto x) { return pad(x, {1, 1, 1, 1}, {PadMode::circular}); }, small);
  for (const X& x : {small, rand<X>({8, 3, 128, 128})}) {
    const auto grid = nn::parameter(floats(8, x.shape()[2], x.shape()[3], 2) * 2 - 1);
    both_ways("`grid_sample`", to_string(x.shape()), [&](auto each) { return grid_sample(each, grid); }, x);
  }
}

void training(const Table& table, const World& world) {
  table.both_ways(
      "`drop_path` and backward, [8, 3136, 96]", [](auto x) { return drop_path(x, {.p = 0.1}); }, floats(8, 3136, 96));
  table.row(
      "`mixup`, [32, 3, 224, 224]", [](auto x, auto labels) { return mixup(x, labels, {.classes = 1000}); },
      floats(32, 3, 224, 224), integers(1000, 32));
  nn::Linear<Cpu, float> layer(world.placement(), 512, 2048, {.bias = false});
  layer.weight.set_grad(randn<decltype(layer.weight.grad())>(world.placement(), {2048, 512}));
  const auto step = [&](const std::string& name, auto optimizer) {
    table.row(name + " step, [2048, 512]", [&] { optimizer.step(); });
  };
  step("`RmsProp`", optim::RmsProp(layer.parameters()));
  step("`Lamb`", optim::Lamb(layer.parameters()));
  step("`Muon`", optim::Muon(layer.parameters()));
  optim::Ema average(layer);
  table.row("`Ema` update, [2048, 512]", [&] { average.update(); });
}

int main(int argc, char** argv) try {
  Table table;
  int threads = 2;
  CLI::App app("Times everyday ops on the CPU.");
  app.add_option("--rounds", table.rounds, "Timed runs of each case")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  app.add_option("--threads", threads, "Of the one rank")->check(CLI::PositiveNumber)->capture_default_str();
  app.add_option("--only", table.only, "Run the cases whose names contain this");
  CLI11_PARSE(app, argc, argv);

  launch({.ranks = 1, .threads = threads}, [&](World& world) {
    images<Of<4>>(table, "");
    images<Of<4, float, ChannelsLast<4>>>(table, ", channels-last");
    training(table, world);
    shapes(table);
    indexing(table);
    maths(table);
    products(table);
    creation(table);
    activations_and_losses(table);
    fused(table);
  });
} catch (const Error& error) {
  std::fprintf(stderr, "everyday: %s\n", error.what());
  return 1;
}
