#pragma once

#include <concepts>
#include <cstddef>
#include <tuple>
#include <utility>

#include <tessera/nn/module.hpp>

namespace tessera {
namespace detail {

/// The device of the first that is a module.
template <class... Layers>
struct FirstDevice {
  static_assert(sizeof...(Layers) > 0, "Sequential needs a module among its layers. Call plain functions directly.");
};
template <class First, class... Others>
struct FirstDevice<First, Others...> : FirstDevice<Others...> {};
template <class First, class... Others>
  requires requires(const First& layer) { device_of_module(layer); }
struct FirstDevice<First, Others...> {
  using Type = decltype(device_of_module(std::declval<const First&>()));
};

}  // namespace detail

namespace nn {

/// Calls its layers in order. Each is a module, or a function of one tensor such as a lambda. As in PyTorch, the
/// modules are named by their place among all the layers: "0.weight", "2.weight".
///
///     nn::Sequential net(nn::Linear<Cpu, float>(all, 4, 8), [](auto x) { return relu(x); }, nn::Dropout<Cpu>(0.1));
template <class... Layers>
class Sequential : public Module<typename detail::FirstDevice<Layers...>::Type> {
  using D = typename detail::FirstDevice<Layers...>::Type;

 public:
  std::tuple<Layers...> layers;  ///< `std::get<0>(net.layers)` is the first.

  /// It keeps copies, which share their tensors with the layers given.
  explicit Sequential(const Layers&... given) : layers(given...) {}

  /// Names the layers by their places, from "0".
  void describe(Members<D>& members) const override {
    std::size_t place = 0;
    const auto name = [&]<class Layer>(const Layer& layer) {
      if constexpr (std::derived_from<Layer, Module<D>>) members.child(kit::text(place), layer);
      ++place;
    };
    std::apply([&](const Layers&... each) { (name(each), ...); }, layers);
  }

  /// The result's type follows from each layer's in turn.
  template <AnyTensor X>
  auto operator()(const X& x) const {
    return from<0>(x);
  }

 private:
  template <std::size_t Place, class X>
  auto from(const X& x) const {
    if constexpr (Place == sizeof...(Layers)) {
      return x;
    } else {
      return from<Place + 1>(std::get<Place>(layers)(x));
    }
  }
};

}  // namespace nn
}  // namespace tessera
