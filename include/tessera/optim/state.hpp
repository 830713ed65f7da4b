#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include <tessera/array/array.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/list.hpp>

namespace tessera::detail {

/// One of the tensors that an optimizer keeps for a parameter. Its layout need not be the parameter's.
struct StateTensor {
  std::string_view name;
  const Variable* parameter;
  Layout layout;
  ArrayPtr* array;  ///< Null until the first update, and after it on ranks that hold none of the parameter.
};

struct StateNumber {
  std::string name;
  std::variant<double*, std::int64_t*, bool*> value;
};

/// All that an optimizer's later steps depend on, for a checkpoint to read and write. It points into the optimizer.
struct OptimizerState {
  List<StateTensor> tensors;
  List<StateNumber> numbers;
  List<std::size_t> group_ends{};  ///< In `tensors`. The options of group `i` are the numbers "groups.i.*".
};

}  // namespace tessera::detail
