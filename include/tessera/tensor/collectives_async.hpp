#pragma once

#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/tensor/collectives.hpp>
#include <tessera/tensor/tensor.hpp>

// Communication that goes on beside a rank's other work. Messages between two ranks arrive in the order sent, and two
// ranks must start the all-reduces that they share in the same order, whatever the placements.

namespace tessera {
namespace detail {

/// A started operation below the types.
class Started {
 public:
  /// Starts `begin(a copy of the operand)`. With the operand itself, a write to it would corrupt other ranks' results.
  Started(std::string_view origin, const ArrayPtr& operand, Layout like,
          FunctionRef<std::shared_ptr<Request>(std::shared_ptr<Storage>)> begin)
      : origin_(origin), like_(std::move(like)) {
    if (operand) copy_ = copy_of(*operand);
    request_ = begin(copy_ ? copy_->storage : nullptr);
    world_ = current<Communicator>()->world();
  }

  Buffer wait() {
    require(request_ != nullptr, origin_, ": wait() was called already. Keep what it returns");
    communicator_of(*world_, origin_).refuse_forked_child(origin_);
    const ScopedEvent event("collective", origin_);
    return std::exchange(request_, nullptr)->wait();
  }

  /// What has arrived, or else the copy of the operand, in which a collective works.
  VariablePtr result() {
    const Buffer buffer = wait();
    if (copy_) return make_variable(std::exchange(copy_, nullptr));
    return make_variable(make_array(with_shape(like_, buffer.shape), buffer.storage));
  }

 private:
  std::string_view origin_;
  Layout like_;
  ArrayPtr copy_;
  std::shared_ptr<Request> request_;
  MeshPtr world_;
};

/// Starts to send `input` to `peer`, or without one to receive from it.
inline std::shared_ptr<Request> start_message(std::string_view origin, const Layout& like, int peer,
                                              std::shared_ptr<Storage> input) {
  Communicator* communicator = current<Communicator>();
  require(communicator != nullptr, origin, ": there are no ranks here. Call it inside launch()");
  require(peer >= 0 && peer < communicator->ranks(), origin, ": no rank ", peer, " in a world of ",
          communicator->ranks());
  const int self = communicator->rank();
  const Call call = local_call(input ? Collective::send : Collective::recv, origin, like);
  const Group pair = input ? Group{{self, peer}, 0} : Group{{peer, self}, 1};
  return communicator->start_message(pair, call, std::move(input));
}

inline Started started_message(std::string_view origin, const ArrayPtr& operand, const Layout& like, int peer) {
  return {origin, operand, like,
          [&](std::shared_ptr<Storage> input) { return start_message(origin, like, peer, std::move(input)); }};
}

}  // namespace detail

namespace comm {

/// An operation under way, whose result is the tensor `X`, or `void`. It goes on even if the handle is dropped.
template <class X>
  requires(LocalTensor<X> || std::is_void_v<X>)
class [[nodiscard]] Handle {
 public:
  /// Made by the functions that start an operation.
  explicit Handle(detail::Started started) : started_(std::move(started)) {}
  ///@{
  /// The right to wait moves, and cannot be copied.
  Handle(Handle&&) noexcept = default;
  Handle& operator=(Handle&&) noexcept = default;
  ///@}

  /// Waits for the other ranks to start their parts, and for the data. Call it once.
  X wait() {
    if constexpr (std::is_void_v<X>) {
      started_.wait();
    } else {
      return X(started_.result());
    }
  }

 private:
  detail::Started started_;
};

/// Starts an `all_reduce` of a copy of `x`.
template <LocalTensor X, int N>
Handle<X> all_reduce_async(const X& x, const Placement<N>& placement, ReduceOp op = ReduceOp::sum) {
  static constexpr std::string_view origin = "comm::all_reduce_async";
  auto collective = detail::collective_on(Collective::all_reduce, origin, *variable_of(x), *mesh_of(placement), op);
  return Handle<X>({origin, variable_of(x)->array, detail::array_of(x).layout,
                    [&](std::shared_ptr<detail::Storage> input) { return collective.start(std::move(input)); }});
}

/// Sends a copy of `x` to rank `to` and returns at once, so ranks may all send before they receive.
template <LocalTensor X>
void send(const X& x, int to) {
  detail::started_message("comm::send", detail::comm_operand("comm::send", *variable_of(x)), detail::array_of(x).layout,
                          to);
}

/// `send`, with a handle that waits until the receiver has taken the message.
template <LocalTensor X>
Handle<void> isend(const X& x, int to) {
  return Handle<void>(detail::started_message("comm::isend", detail::comm_operand("comm::isend", *variable_of(x)),
                                              detail::array_of(x).layout, to));
}

/// The next tensor that rank `from` sends to this one. It must be an `X`, and brings its shape along.
template <LocalTensor X>
[[nodiscard]] X recv(int from) {
  return X(detail::started_message("comm::recv", nullptr, detail::local_layout<X>(), from).result());
}

/// Starts a `recv`.
template <LocalTensor X>
Handle<X> irecv(int from) {
  return Handle<X>(detail::started_message("comm::irecv", nullptr, detail::local_layout<X>(), from));
}

}  // namespace comm
}  // namespace tessera
