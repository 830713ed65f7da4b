#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include <tessera/comm/traffic.hpp>
#include <tessera/tensor/backward.hpp>

#include "support/device.hpp"
#include "support/gradient_check.hpp"
#include "support/reference.hpp"
#include "support/sweep.hpp"

// What the tests of ops share. Operand types are named with `double`, which stands for each floating-point dtype.
//
//     CHECK(check_dtypes<Of<2, S0>, Of<2, B>>(torch, "matmul", [](auto a, auto b) { return matmul(a, b); }));
//     static_assert(Same<decltype(matmul(an<2, S0>, an<2, B>)), Of<2, S0>>);

namespace tessera::test {

using S0 = Split<0>;
using S1 = Split<1>;
using S2 = Split<2>;
using S3 = Split<3>;
using B = Broadcast;
using P = PartialSum;

template <int Axes, class S, class T = double>
using Of = Tensor<Device, T, Contiguous<Axes>, S>;
template <int Axes, class S, class T = double>
using LastOf = Tensor<Device, T, ChannelsLast<Axes>, S>;

/// The usual operands.
using X = Of<3, S0>;
using Last = LastOf<3, S1>;

/// Operands for `decltype`.
template <int Axes, class S, class T = double>
extern const Of<Axes, S, T> an;
template <int Axes, class S, class T = double>
extern const LastOf<Axes, S, T> a_last;

template <class X, class Y>
concept Same = std::same_as<X, Y>;

template <class X, class T>
using InDtype = WithDtype<X, std::conditional_t<Same<typename X::Dtype, double>, T, typename X::Dtype>>;

/// A case against PyTorch and, if it has gradients, against finite differences.
inline Verdict check_case(const Reference& torch, const std::string& name, const Computation& computation) {
  Verdict verdict = torch.check(name, computation);
  if (!verdict || !torch.contains(name + ".dy")) return verdict;
  const std::vector<Values> operands = torch.operands(name);
  std::size_t constants = 0;
  while (!torch.contains(detail::text(name, ".dx", operands.size() - 1 - constants))) ++constants;
  return check_gradients(computation, operands, constants);
}

template <AnyTensor... Xs, class Function>
Verdict check_double(const Reference& torch, const std::string& name, Function function) {
  return check_case(torch, name, on<Xs...>(function));
}

/// `check_double`; then `float` against PyTorch, and the 16-bit types against `float` to within four times their
/// epsilon, since each rank rounds its own summand of a gradient. Quick builds for Cuda try only `Half`, which
/// is computed in `float`, and the build for Cpu beside them leaves it out.
template <AnyTensor... Xs, class Function>
Verdict check_dtypes(const Reference& torch, const std::string& name, Function function) {
  Verdict verdict = check_double<Xs...>(torch, name, function);
#ifdef TESSERA_TEST_QUICK
  if (verdict)
    verdict = torch.check_against(name, on<InDtype<Xs, Half>...>(function), on<Xs...>(function), 4 * 0x1p-10);
#else
  const auto in_float = on<InDtype<Xs, float>...>(function);
  if (verdict) verdict = torch.check(name, in_float, 1e-5);
#ifndef TESSERA_TEST_HALF_ON_CUDA
  if (verdict) verdict = torch.check_against(name, on<InDtype<Xs, Half>...>(function), in_float, 4 * 0x1p-10);
#endif
  if (verdict) verdict = torch.check_against(name, on<InDtype<Xs, BFloat16>...>(function), in_float, 4 * 0x1p-7);
#endif
  return verdict;
}

/// A leaf that requires a gradient, on all ranks.
template <GlobalTensor X>
X leaf(const World& world, const Values& values) {
  X x = make_tensor<X>(world.placement(), values);
  x.set_requires_grad(true);
  return x;
}

/// Runs backward from a gradient of ones, which takes no communication.
template <AnyTensor Y>
void backward_ones(const Y& y) {
  backward(y, detail::filled<typename Y::Gradient>(detail::array_of(y).layout.gradient().distribution, 1));
}

/// What this rank sends while `step` runs.
inline Traffic traffic_of(const World& world, detail::FunctionRef<void()> step) {
  const Traffic before = world.traffic();
  step();
  return world.traffic() - before;
}

/// Whether the traffic is `calls` collectives, all of one kind, that send `bytes` from this rank.
inline Verdict consists_of(const Traffic& traffic, std::int64_t calls, Collective kind, std::int64_t bytes) {
  if (traffic.calls() == calls && traffic.calls(kind) == calls && traffic.bytes() == bytes) return {};
  return {detail::text(traffic.calls(), " collectives, ", traffic.calls(kind), " of them ", kind, ", sent ",
                       traffic.bytes(), " bytes")};
}

}  // namespace tessera::test
