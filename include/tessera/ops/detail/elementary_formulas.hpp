#pragma once

#include <string_view>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/lanes_exponential.hpp>
#include <tessera/device/loops/lanes_trigonometry.hpp>
#include <tessera/op/function.hpp>

// Elementary functions with their gradients, for numbers and for `Lanes`. They serve as ops and inside `fuse`.

namespace tessera::detail::math {

struct Exp2 : FloatFunction {
  static constexpr std::string_view name = "exp2";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return exp2(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy * (exp2(x) * T(0.6931471805599453));
  }
};

struct Expm1 : FloatFunction {
  static constexpr std::string_view name = "expm1";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return expm1(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy * exp(x);
  }
};

struct Log2 : FloatFunction {
  static constexpr std::string_view name = "log2";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return log2(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy / (x * T(0.6931471805599453));
  }
};

struct Log10 : FloatFunction {
  static constexpr std::string_view name = "log10";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return log10(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy / (x * T(2.302585092994046));
  }
};

struct Tan : FloatFunction {
  static constexpr std::string_view name = "tan";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return tan(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    const T y = tan(x);
    return dy * (1 + y * y);
  }
};

struct Asin : FloatFunction {
  static constexpr std::string_view name = "asin";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return asin(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy / sqrt((1 - x) * (1 + x));
  }
};

struct Acos : FloatFunction {
  static constexpr std::string_view name = "acos";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return acos(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return -dy / sqrt((1 - x) * (1 + x));
  }
};

struct Atan : FloatFunction {
  static constexpr std::string_view name = "atan";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return atan(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy / (1 + x * x);
  }
};

struct Sinh : FloatFunction {
  static constexpr std::string_view name = "sinh";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return sinh(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy * cosh(x);
  }
};

struct Cosh : FloatFunction {
  static constexpr std::string_view name = "cosh";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return cosh(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy * sinh(x);
  }
};

struct Asinh : FloatFunction {
  static constexpr std::string_view name = "asinh";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return asinh(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy / sqrt(x * x + 1);
  }
};

struct Acosh : FloatFunction {
  static constexpr std::string_view name = "acosh";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return acosh(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy / sqrt((x - 1) * (x + 1));
  }
};

struct Atanh : FloatFunction {
  static constexpr std::string_view name = "atanh";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return atanh(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy / ((1 - x) * (1 + x));
  }
};

struct Erfc : FloatFunction {
  static constexpr std::string_view name = "erfc";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return erfc(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy * (decay(x * x) * T(-1.1283791670955126));
  }
};

struct Trunc : FloatFunction {
  static constexpr std::string_view name = "trunc";
  static constexpr Reads reads = Reads::nothing;
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return trunc(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& /*dy*/) const {
    return 0;
  }
};

}  // namespace tessera::detail::math
