#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include <tessera/array/array.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/autograd/update_log.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/op/implicit_communication.hpp>
#include <tessera/op/stand_ins.hpp>

namespace tessera::detail {

/// The operands that an op's forward writes. Where the call converts one, forward writes the converted copy, which is
/// then converted back.
class UpdatedOperands {
 public:
  /// Make it before the `OpCall`, which replaces the `operands` with their conversions. Bit i of `which` is operand i.
  UpdatedOperands(std::string_view op, unsigned which, std::span<VariablePtr> operands) : op_(op), operands_(operands) {
    StandIns::replace_all(operands);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (!contains(which, static_cast<int>(i))) continue;
      operands[i]->note_read(op);
      require(!operands[i]->is_recorded(), op, ": forward updates operand ", i,
              ", so it cannot require a gradient. Make it a buffer, or let forward take it as const");
      for (std::size_t other = 0; other < operands.size(); ++other)
        require(other == i || operands[other]->array->storage != operands[i]->array->storage, op,
                ": forward updates operand ", i, ", which is also operand ", other, ". Pass a clone(x) for one");
      given_.push_back({i, operands[i]->array});
    }
    for (const Given& each : given_) begin_update(each.array);
  }

  /// Between the conversions and forward.
  void prepare() const {
    for (const auto& [index, array] : given_) {
      const Array& converted = *operands_[index]->array;
      check_conversion_allowed(op_, index, converted.distribution(), array->distribution(), false);
      converted.unshare();
    }
  }

  /// After forward.
  void write_back() const {
    for (const auto& [index, array] : given_) {
      const ArrayPtr updated = convert_array(operands_[index]->array, array->layout, op_);
      if (updated->storage != array->storage) copy_shard(*array, *updated);
    }
  }

 private:
  struct Given {
    std::size_t index;
    ArrayPtr array;
  };

  std::string_view op_;
  std::span<const VariablePtr> operands_;
  List<Given> given_;
};

/// Stands in for it in the ops that update none, so that they do not compile it.
struct NoUpdatedOperands {
  NoUpdatedOperands(std::string_view /*op*/, unsigned /*which*/, std::span<const VariablePtr> /*operands*/) {}
};

}  // namespace tessera::detail
