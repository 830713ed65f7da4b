#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

namespace tessera::detail {

template <class Signature>
class FunctionRef;

/// A borrowed callable. It lets loops, pools and transports be compiled once instead of once per kernel.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class F>
    requires(!std::same_as<F, FunctionRef> && std::is_invocable_r_v<Result, const F&, Args...>)
  FunctionRef(const F& function)
      : function_(static_cast<const void*>(&function)), call_([](const void* erased, Args... args) -> Result {
          return (*static_cast<const F*>(erased))(std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return call_(function_, std::forward<Args>(args)...); }

 private:
  const void* function_;
  Result (*call_)(const void*, Args...);
};

}  // namespace tessera::detail
