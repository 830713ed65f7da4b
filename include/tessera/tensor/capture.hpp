#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include <tessera/autograd/read_log.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/tensor/capture/replayer.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace detail {

template <class X>
inline constexpr bool is_step_argument =
    AnyTensor<X> || ((std::is_arithmetic_v<X> || std::is_enum_v<X>) && sizeof(X) <= 8);

/// The first asynchronous device among those of some types, or `void`.
template <class... X>
struct GraphDevice : std::type_identity<void> {};
template <class X, class... Rest>
struct GraphDevice<X, Rest...> : GraphDevice<Rest...> {};
template <AnyTensor X, class... Rest>
  requires X::Device::asynchronous
struct GraphDevice<X, Rest...> : std::type_identity<typename X::Device> {};

/// Takes a step's result apart, and puts it together again.
template <class R>
struct StepResult {
  static constexpr bool valid = std::is_void_v<R>;
  template <class... Arguments>
  using Device = GraphDevice<Arguments...>::type;
  static void from(const Variables& /*none*/) {}
};

template <AnyTensor R>
struct StepResult<R> {
  static constexpr bool valid = true;
  template <class... Arguments>
  using Device = GraphDevice<Arguments..., R>::type;
  static Variables of(const R& result) { return {variable_of(result)}; }
  static R from(const Variables& parts) { return R(parts[0]); }
};

template <template <class...> class Tuple, AnyTensor... X>
  requires std::same_as<Tuple<X...>, std::tuple<X...>> || requires(Tuple<X...> pair) { pair.second; }
struct StepResult<Tuple<X...>> {
  static constexpr bool valid = true;
  template <class... Arguments>
  using Device = GraphDevice<Arguments..., X...>::type;
  static Variables of(const Tuple<X...>& result) {
    return std::apply([](const X&... each) { return Variables{variable_of(each)...}; }, result);
  }
  static Tuple<X...> from(const Variables& parts) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return Tuple<X...>(X(parts[I])...);
    }(std::index_sequence_for<X...>{});
  }
};

}  // namespace detail

/// What `capture` gives. Copies share their graphs.
template <class Step>
class Captured {
 public:
  /// See `capture`.
  explicit Captured(Step step) : state_(std::make_shared<State>(std::move(step))) {}

  /// Does what `step(arguments...)` does. The tensors that it returns are the caller's own.
  template <class... Arguments>
    requires std::invocable<Step&, const Arguments&...>
  auto operator()(const Arguments&... arguments) const {
    using Result = std::remove_cvref_t<std::invoke_result_t<Step&, const Arguments&...>>;
    using Parts = detail::StepResult<Result>;
    static_assert((detail::is_step_argument<Arguments> && ...),
                  "A captured step takes tensors, numbers and enums. Pass the members of anything else one by one.");
    static_assert(Parts::valid,
                  "A captured step returns nothing, a tensor, or a pair or tuple of tensors. Read values after it.");
    using Device = Parts::template Device<Arguments...>;

    if (detail::current<detail::InCapturedStep>() != nullptr) return state_->step(arguments...);
    detail::InCapturedStep inside;
    const detail::Current<detail::InCapturedStep> scope(inside);
    if constexpr (Parts::valid && !std::is_void_v<Device>) {
      if (detail::current<detail::ReadLog>() == nullptr && !detail::is_recomputing())
        return Parts::from(call_on<Device, Result>(arguments...));
    }
    return state_->step(arguments...);
  }

  /// The calls so far that were one launch of a graph, without a run of the step's code.
  [[nodiscard]] std::int64_t replays() const { return state_->record.replays; }

  /// Why the last call launched the step's kernels one by one. Empty if it launched a graph.
  [[nodiscard]] const std::string& why_eager() const { return state_->record.why_eager; }

 private:
  struct State {
    explicit State(Step given) : step(std::move(given)) {}

    Step step;
    detail::CaptureRecord record{0, "the step takes and returns no tensor on a GPU"};
    std::unique_ptr<detail::AnyReplayer> replayer;
    std::atomic<bool> busy = false;
  };

  template <class Device, class Result, class... Arguments>
  detail::Variables call_on(const Arguments&... arguments) const {
    detail::Variables tensors;
    // The step may be overloaded, and do something else for the same values of another type.
    static constexpr char overload = 0;
    detail::List<std::uint64_t> numbers{reinterpret_cast<std::uintptr_t>(&overload)};
    (add(arguments, tensors, numbers), ...);
    const auto erased = [&](std::span<const detail::VariablePtr> given) -> detail::Variables {
      [[maybe_unused]] const detail::VariablePtr* next = given.data();
      const std::tuple<Arguments...> own{replaced(arguments, next)...};
      if constexpr (std::is_void_v<Result>) {
        std::apply(state_->step, own);
        return {};
      } else {
        return detail::StepResult<Result>::of(std::apply(state_->step, own));
      }
    };

    require(!state_->busy.exchange(true), "capture: two threads call one captured step. Let each rank make its own");
    const auto release = [](std::atomic<bool>* busy) { *busy = false; };
    const std::unique_ptr<std::atomic<bool>, decltype(release)> turn(&state_->busy, release);
    if (!state_->replayer) state_->replayer = std::make_unique<detail::Replayer<Device>>(state_->record);
    return state_->replayer->call(erased, tensors, std::move(numbers));
  }

  template <class X>
  static void add(const X& argument, detail::Variables& tensors, detail::List<std::uint64_t>& numbers) {
    if constexpr (AnyTensor<X>) {
      tensors.push_back(variable_of(argument));
    } else {
      std::memcpy(&numbers.push_back(0), &argument, sizeof(X));
    }
  }

  template <class X>
  static X replaced(const X& argument, const detail::VariablePtr*& next) {
    if constexpr (AnyTensor<X>) {
      return X(*next++);
    } else {
      return argument;
    }
  }

  std::shared_ptr<State> state_;
};

/// A function that does what `step` does. On a GPU, once it has seen the same shapes and modes a few times, each call
/// is one launch of a CUDA graph. On the `Cpu` it runs `step`.
///
/// Schedules, options of optimizers, random numbers, loss scaling and the checks of values work as they do without it,
/// and what cannot be replayed is run. A replay does not run the step's C++, so pass as arguments the plain variables
/// that it reads, and change none in it. Reading a tensor's values on the host within it is an `Error`. If the step
/// communicates, every rank makes the same calls.
template <class Step>
  requires std::move_constructible<Step>
[[nodiscard]] Captured<Step> capture(Step step) {
  return Captured<Step>(std::move(step));
}

}  // namespace tessera
