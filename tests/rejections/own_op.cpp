#include <string_view>

#include <tessera/tessera.hpp>

using namespace tessera;

using Rows = Shard<Cpu, float, Contiguous<2>>;

struct Copy {
#if CASE == 1  // expect: This op has no name. Declare static constexpr std::string_view name.
#else
  static constexpr std::string_view name = "copy";
#endif

#if CASE == 2    // expect: This op has no signatures for its operands. Declare static constexpr Signatures<N>
#elif CASE == 3  // expect: This op has no signatures for its operands. Declare static constexpr Signatures<N>
  static constexpr Signatures<2> signatures() { return {}; }
#else
  static constexpr Signatures<1> signatures() { return {}; }
#endif

#if CASE == 4    // expect: This op has no shape rule for its operands. Declare Shape<N> shape(
#elif CASE == 5  // expect: This op has no shape rule for its operands. Declare Shape<N> shape(
  static Shape<3> shape(const Shape<3>& x) { return x; }
#elif CASE == 6  // expect: This op has no shape rule for its operands. Declare Shape<N> shape(
  static Shape<1> shape(const Shape<2>& x) { return {x[0]}; }
#else
  static Shape<2> shape(const Shape<2>& x) { return x; }
#endif

#if CASE == 7  // expect: This op has no forward of the right form. Declare one, not a template: void forward(
  static void forward(Rows& y, const Rows& x) { y.share(x); }
#elif CASE == 8  // expect: This op has no forward of the right form. Declare one, not a template: void forward(
  static void forward(const OpContext& /*context*/, auto& y, const auto& x) { y.share(x); }
#elif CASE == 9  // expect: This op has no forward of the right form. Declare one, not a template: void forward(
  using Whole = Tensor<Cpu, float, Contiguous<2>, Local>;
  static void forward(const OpContext& /*context*/, Whole& y, const Whole& x) { y = x; }
#else
  static void forward(const OpContext& /*context*/, Rows& y, const Rows& x) { y.share(x); }
#endif

#if CASE == 10  // expect: This op's backward does not match its forward. Declare backward(
  static void backward(const Rows& dy, Rows& dx) { dx.share(dy); }
#else
  static void backward(const OpContext& /*context*/, const Rows& dy, Rows& dx) { dx.share(dy); }
#endif
};

template <AnyTensor X>
OpResult<Copy, X> copy(const X& x) {
  return apply(Copy{}, x);
}

void misuse(const Tensor<Cpu, float, Contiguous<2>, Split<0>>& x) {
  relu(copy(x));
#if CASE == 11  // expect: This op takes another number of operands. See its forward.
  apply(Copy{}, x, x);
#endif
}
