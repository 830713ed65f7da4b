#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include <tessera/ops/detail/contractor.hpp>
#include <tessera/ops/detail/subscripts.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera::detail {

/// `einsum` of one or two operands.
template <class D, class T, Subscripts Out, Subscripts... In>
class Contraction {
  template <Subscripts Of>
  using With = Shard<D, T, Contiguous<length_of(Of)>>;
  static constexpr std::size_t arity = sizeof...(In);
  static constexpr std::array<Subscripts, arity> operands{In...};

 public:
  static constexpr std::string_view name = "einsum";
  static constexpr bool floating_only = true;
  static constexpr bool broadcasts = true;

  /// A letter may be split in all operands that have it, unless one has it twice. The result is then split along it
  /// too, or else a partial sum. And the op is linear in each operand.
  static constexpr Signatures<arity> signatures() {
    Signatures<arity> list;
    std::array<bool, 128> seen{};
    std::size_t room = 2 * max_axes - arity;
    for (Subscripts each : {Out, In...}) {
      for (; each != 0; each >>= 8U) {
        const char letter = letter_at(each, 0);
        if (seen[static_cast<unsigned char>(letter)] || ((count_of(In, letter) > 1) || ...) || room == 0) continue;
        seen[static_cast<unsigned char>(letter)] = true, --room;
        list.add({split_at(In, letter, sbp::broadcast)...}, split_at(Out, letter, sbp::partial_sum));
      }
    }
    for (std::size_t i = 0; i < arity; ++i) {
      std::array<AxisSbp, arity> given{};
      given[i] = sbp::partial_sum;
      list.add(given, sbp::partial_sum);
    }
    return list;
  }

  [[nodiscard]] Shape<length_of(Out)> shape(const Shape<length_of(In)>&... shapes) const {
    const std::array<Dims, arity> given{shapes...};
    std::array<std::int64_t, 128> extents{};
    extents.fill(1);
    for (std::size_t i = 0; i < arity; ++i) {
      for (int axis = 0; axis < given[i].size(); ++axis) {
        const char letter = letter_at(operands[i], axis);
        const std::int64_t own = given[i][axis], on_diagonal = given[i][axis_with(operands[i], letter)];
        std::int64_t& extent = extents[static_cast<unsigned char>(letter)];
        if (own != on_diagonal || (own != extent && own != 1 && extent != 1))
          fail("einsum: ", letter < 'A' ? std::string("an axis of ...") : std::string(1, letter), " is both ",
               own != on_diagonal ? on_diagonal : extent, " and ", own, " in ",
               text(text(" and ", shapes)...).substr(5),
               ". Extents of one letter must be equal, or 1 in a whole operand");
        if (own != 1) extent = own;
      }
    }
    Dims result;
    for (Subscripts rest = Out; rest != 0; rest >>= 8U)
      result.push_back(extents[static_cast<unsigned char>(letter_at(rest, 0))]);
    return result.as_shape<length_of(Out)>();
  }

  void forward(const OpContext& context, With<Out>& y, const With<In>&... x) {
    contract<Out, In...>(y, x...);
    if constexpr (arity == 2) {
      if (context.needs_gradient(1)) std::get<0>(saved_) = std::get<0>(std::tie(x...));
      if (context.needs_gradient(0)) std::get<1>(saved_) = std::get<1>(std::tie(x...));
    }
  }

  void backward(const OpContext& /*context*/, const With<Out>& dy, With<In>&... dx) const {
    if constexpr (arity == 1) {
      contract<In..., Out>(dx..., dy);
    } else {
      const auto [da, db] = std::tie(dx...);
      if (da) contract<operands[0], Out, operands[1]>(da, dy, std::get<1>(saved_));
      if (db) contract<operands[1], operands[0], Out>(db, std::get<0>(saved_), dy);
    }
  }

 private:
  static constexpr AxisSbp split_at(Subscripts all, char letter, AxisSbp without) {
    return count_of(all, letter) > 0 ? sbp::split(axis_with(all, letter)) : without;
  }

  template <Subscripts To, Subscripts... From>
  static void contract(With<To>& out, const With<From>&... in) {
    Contractor<D, T> contractor;
    contractor.run(contractor.add(To, out), contractor.add(From, in)...);
  }

  std::tuple<With<In>...> saved_;
};

}  // namespace tessera::detail
