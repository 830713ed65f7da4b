#include <string_view>
#include <tuple>
#include <vector>

#include <tessera/tessera.hpp>

using namespace tessera;

using Rows = Shard<Cpu, float, Contiguous<2>>;
template <class Sbp>
using Matrix = Tensor<Cpu, float, Contiguous<2>, Sbp>;

#if CASE == 1  // expect: This functor is no Function. Derive it from kit::Function
struct Twice {
#else
struct Twice : kit::Function {
#endif
#if CASE == 2  // expect: This function has no name. Declare static constexpr std::string_view name.
#else
  static constexpr std::string_view name = "twice";
#endif
#if CASE == 3  // expect: A function is copied to the device byte by byte. Let it hold only numbers
  std::vector<float> table;
#endif
#if CASE == 4  // expect: This function cannot be called on the elements. Declare T operator()(T x) const
  float operator()(float x) { return 2 * x; }
#else
  float operator()(float x) const { return 2 * x; }
#endif
#if CASE == 5  // expect: This function has no gradient of the right form. Declare T gradient(T dy, T x) const
  float gradient(float dy) const { return 2 * dy; }
#else
  float gradient(float dy, float /*x*/) const { return 2 * dy; }
#endif
};

struct Plus : kit::Function {
  static constexpr std::string_view name = "plus";
  float operator()(float a, float b) const { return a + b; }
  float left(float dy) const { return dy; }
#if CASE == 6  // expect: This function lacks the gradient of an argument. Declare T left(
#else
  float right(float dy) const { return dy; }
#endif
};

struct Pair {
  static constexpr std::string_view name = "pair";
#if CASE == 7  // expect: or Signatures<N, R> for R results.
  static constexpr Signatures<2> signatures() { return {}; }
#else
  static constexpr Signatures<2, 2> signatures() { return {}; }
#endif
#if CASE == 8  // expect: For several results, return a std::tuple of shapes.
  static Shape<2> shape(const Shape<2>& x, const Shape<2>& /*state*/) { return x; }
#else
  static std::tuple<Shape<2>, Shape<2>> shape(const Shape<2>& x, const Shape<2>& state) { return {x, state}; }
#endif
#if CASE == 9  // expect: An op with several results cannot reshape or shift an axis.
  static constexpr int shifted_axis = 0;
#endif
  static void forward(const OpContext& /*context*/, std::tuple<Rows, Rows>& y, const Rows& x, Rows& state) {
    kit::gemm(std::get<0>(y), x, kit::reshaped<2>(state, x.shape()));
  }
};

void misuse(const Matrix<Split<0>>& x, [[maybe_unused]] const Matrix<Local>& own, const Matrix<Broadcast>& state, [[maybe_unused]] Rows& rows) {
  relu(kit::unary<Twice>(x));
  relu(kit::binary<Plus>(x, 1));
  apply(Pair{}, x, state);
#if CASE == 10  // expect: Each rank would update this global operand from its own Local data. Make both global, or both Local.
  apply(Pair{}, own, state);
#elif CASE == 11  // expect: gemm needs three shards of one floating-point dtype.
  kit::gemm(rows, rows, Shard<Cpu, double, Contiguous<2>>());
#elif CASE == 12  // expect: gemm needs row-major matrices. Let forward take these shards as Contiguous.
  kit::gemm(rows, Shard<Cpu, float, ChannelsLast<3>>(), rows);
#elif CASE == 13  // expect: reshaped needs row-major memory. Let forward take this shard as Contiguous.
  kit::reshaped<1>(Shard<Cpu, float, ChannelsLast<3>>(), {8});
#elif CASE == 14  // expect: This function cannot be called on the elements.
  relu(kit::binary<Twice>(x, x));
#endif
}
