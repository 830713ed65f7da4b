#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include <tessera/comm/mpi/channel.hpp>
#include <tessera/comm/mpi/deadline.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/device/memory/elements.hpp>

// The objects that MPI's own collectives need.

namespace tessera::detail {

/// Where MPI has no operator, or not ours: it has no 16-bit floats, lets a NaN lose `min` and `max`, and Open MPI's
/// sums of bytes saturate.
template <class T, ReduceOp Op>
void combine_for_mpi(void* terms, void* totals, int* count, MPI_Datatype* /*type*/) {
  const T* term = static_cast<const T*>(terms);
  T* total = static_cast<T*>(totals);
  for (int i = 0; i < *count; ++i) total[i] = convert<T>(Combine<Op, Wide<T>>{}(widen(term[i]), widen(total[i])));
}

struct MpiReduction {
  MPI_Datatype type;
  MPI_Op op;
};

/// Owns the communicators of large groups, and our operators.
class MpiGroups {
 public:
  explicit MpiGroups(const MpiChannel& channel) : parent_(channel.comm()) {}
  MpiGroups(const MpiGroups&) = delete;
  MpiGroups& operator=(const MpiGroups&) = delete;
  ~MpiGroups() {
    if (mpi_has_ended()) return;
    for (auto& [ranks, pair] : communicators_)
      for (MPI_Comm& each : pair) check_mpi(MPI_Comm_free(&each), "MPI_Comm_free");
    for (auto& [function, op] : operators_) check_mpi(MPI_Op_free(&op), "MPI_Op_free");
  }

  double timeout = 0;  ///< In seconds.

  [[nodiscard]] bool knows(const std::vector<int>& ranks) const { return communicators_.contains(ranks); }
  /// MPI has only so many communicators. Further groups send directly.
  [[nodiscard]] bool has_room() const { return communicators_.size() < 128; }

  /// Each lane has its own, because calls keep their order only within a lane. At first it is collective, and blocks.
  MPI_Comm communicator(const std::vector<int>& ranks, Lane lane) {
    const auto [entry, is_new] = communicators_.try_emplace(ranks);
    if (is_new) with_deadline("MPI_Comm_create_group", timeout, [&, &pair = entry->second] { create(ranks, pair); });
    return entry->second[lane == Lane::blocking ? 0 : 1];
  }

  /// `op` is not `mean`, and it is `sum` for a 16-bit dtype.
  MpiReduction reduction(DtypeId dtype, ReduceOp op) {
    const bool orders = op == ReduceOp::min || op == ReduceOp::max;
    switch (dtype) {
      case DtypeId::float32: return {MPI_FLOAT, orders ? own<float>(op) : built_in(op)};
      case DtypeId::float64: return {MPI_DOUBLE, orders ? own<double>(op) : built_in(op)};
      case DtypeId::half: return {MPI_UINT16_T, own(&combine_for_mpi<Half, ReduceOp::sum>)};
      case DtypeId::bfloat16: return {MPI_UINT16_T, own(&combine_for_mpi<BFloat16, ReduceOp::sum>)};
      case DtypeId::int32: return {MPI_INT32_T, built_in(op)};
      case DtypeId::int64: return {MPI_INT64_T, built_in(op)};
      case DtypeId::uint8: return {MPI_UINT8_T, own<std::uint8_t>(op)};
      case DtypeId::boolean: break;
    }
    return {MPI_BYTE, op == ReduceOp::sum || op == ReduceOp::max ? MPI_BOR : MPI_BAND};
  }

 private:
  static MPI_Op built_in(ReduceOp op) {
    switch (op) {
      case ReduceOp::min: return MPI_MIN;
      case ReduceOp::max: return MPI_MAX;
      case ReduceOp::product: return MPI_PROD;
      default: return MPI_SUM;
    }
  }

  template <class T>
  MPI_Op own(ReduceOp op) {
    switch (op) {
      case ReduceOp::min: return own(&combine_for_mpi<T, ReduceOp::min>);
      case ReduceOp::max: return own(&combine_for_mpi<T, ReduceOp::max>);
      case ReduceOp::product: return own(&combine_for_mpi<T, ReduceOp::product>);
      default: return own(&combine_for_mpi<T, ReduceOp::sum>);
    }
  }

  MPI_Op own(MPI_User_function* function) {
    const auto [entry, is_new] = operators_.try_emplace(function);
    if (is_new) check_mpi(MPI_Op_create(function, 1, &entry->second), "MPI_Op_create");
    return entry->second;
  }

  void create(const std::vector<int>& ranks, std::array<MPI_Comm, 2>& pair) const {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    check_mpi(MPI_Comm_group(parent_, &all), "MPI_Comm_group");
    check_mpi(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &members), "MPI_Group_incl");
    check_mpi(MPI_Comm_create_group(parent_, members, MpiChannel::group_tag, pair.data()), "MPI_Comm_create_group");
    check_mpi(MPI_Comm_set_errhandler(pair[0], MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check_mpi(MPI_Comm_dup(pair[0], &pair[1]), "MPI_Comm_dup");
    check_mpi(MPI_Group_free(&members), "MPI_Group_free");
    check_mpi(MPI_Group_free(&all), "MPI_Group_free");
  }

  MPI_Comm parent_;
  std::map<std::vector<int>, std::array<MPI_Comm, 2>> communicators_;
  std::map<MPI_User_function*, MPI_Op> operators_;
};

}  // namespace tessera::detail
