#pragma once

#include <concepts>
#include <utility>

namespace tessera::detail {

template <class Signature>
class FunctionRef;

/// A borrowed callable. It lets loops, pools and transports be compiled once instead of once per kernel.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class F>
    requires(!std::same_as<F, FunctionRef>) && requires(const F& function, Args&&... args) {
      static_cast<Result>(function(static_cast<Args&&>(args)...));
    }
  FunctionRef(const F& function) : function_(static_cast<const void*>(&function)), call_(&call<F>) {}

  Result operator()(Args... args) const { return call_(function_, std::forward<Args>(args)...); }

 private:
  template <class F>
  static Result call(const void* erased, Args... args) {
    return (*static_cast<const F*>(erased))(std::forward<Args>(args)...);
  }

  const void* function_;
  Result (*call_)(const void*, Args...);
};

}  // namespace tessera::detail
