// What an NCCL call does when its stream reaches it.

#include <cmath>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>

#include "nccl_state.hpp"
#include "runtime.hpp"

namespace doubles::nccl {

template <class T>
void reduce(const Operation& call, T* out) {
  using W = tessera::Wide<T>;
  const int ranks = call.communicator->size;
  const bool scales = call.op == ncclAvg && tessera::FloatDtype<T>;
  for (int step = 0; step < ranks; ++step) {
    const std::string& terms = call.data.at((step + 1) % ranks);
    for (std::size_t i = 0; i < call.count; ++i) {
      T term;
      std::memcpy(&term, &terms[i * sizeof(T)], sizeof(T));
      const W b = scales ? W(T(W(term) * W(T(1.0 / ranks)))) : W(term);
      const W a = step > 0 ? W(out[i]) : b;
      if (call.op == ncclMin || call.op == ncclMax) {
        out[i] = T(std::isnan(a) || (call.op == ncclMin ? b < a : b > a) ? b : a);
      } else {
        const auto product = a * b;
        out[i] = step == 0 ? T(b) : T(call.op == ncclProd ? product : a + b);
      }
    }
  }
  for (std::size_t i = 0; call.op == ncclAvg && !scales && i < call.count; ++i) out[i] = T(W(out[i]) / W(ranks));
}

void write_result(const Operation& call) {
  const Communicator& communicator = *call.communicator;
  const std::size_t bytes = bytes_of(call);
  if (call.kind == Kind::send || bytes == 0) return;
  if (call.kind == Kind::broadcast && call.other == communicator.rank && call.send == call.receive) return;
  const std::size_t parts = call.kind == Kind::all_gather ? call.data.size() : 1;
  if (!writes(call.receive, parts * bytes)) return;
  for (const auto& [rank, letter] : call.data) {
    const std::size_t at = call.kind == Kind::all_gather ? static_cast<std::size_t>(rank) * bytes : 0;
    if (call.kind > Kind::reduce_scatter) letter.copy(static_cast<char*>(call.receive) + at, bytes);
  }
  if (call.kind <= Kind::reduce_scatter)
    with_type(call.type, [&]<class T>(T) { reduce(call, static_cast<T*>(call.receive)); });
}

/// A send and its receive write to each other, so neither ends before both have started.
std::string subject_of(const Operation& call, const char* part, bool incoming) {
  const bool of_send = call.kind == (incoming ? Kind::recv : Kind::send);
  return call.subject + part + (of_send ? "-sent" : "");
}

/// Runs on the stream, and says whether the call has ended.
bool advance(Operation& call) {
  const Communicator& communicator = *call.communicator;
  if (!std::exchange(call.posted, true)) {
    const bool gives = call.kind != Kind::recv && (call.kind != Kind::broadcast || call.other == communicator.rank);
    const bool scatters = call.kind == Kind::reduce_scatter;
    const std::size_t bytes = gives ? bytes_of(call) : 0;
    std::string own(bytes * (scatters ? communicator.size : 1), '\0');
    if (!own.empty() && reads(call.send, own.size())) std::memcpy(own.data(), call.send, own.size());
    const auto part_for = [&](int rank) { return own.substr(scatters ? rank * bytes : 0, bytes); };
    for (const auto& [peer, words] : call.told)
      communicator.mail.post(peer, subject_of(call, "-data", false), part_for(peer));
    if (call.kind < Kind::send) call.data[communicator.rank] = part_for(communicator.rank);
  }
  // Every runtime call of every rank polls, so a poll stops at the first peer that is not ready.
  for (auto told = call.told.lower_bound(call.next_peer); told != call.told.end(); ++told) {
    const auto& [peer, words] = *told;
    call.next_peer = peer;
    if (!call.heard.contains(peer)) {
      const std::optional<std::string> theirs = communicator.mail.take(peer, subject_of(call, "-call", true));
      if (!theirs) return false;
      if (!expect(*theirs == words, "NCCL ranks disagree: " + words + " meets " + *theirs)) return true;
      call.heard[peer] = *theirs;
    }
    std::optional<std::string> letter = communicator.mail.take(peer, subject_of(call, "-data", true));
    if (!letter) return false;
    call.data[peer] = std::move(*letter);
  }
  write_result(call);
  return true;
}

void announce(Operation& call) {
  Communicator& communicator = *call.communicator;
  const bool collective = call.kind < Kind::send;
  const std::string sequence = collective ? "" : call.function + std::to_string(call.other);
  call.subject = (collective ? "collective-" : "message-") + std::to_string(communicator.calls[sequence]++);
  for (int peer = 0; peer < communicator.size; ++peer) {
    if (collective ? peer == communicator.rank : peer != call.other) continue;
    std::string words = "count " + std::to_string(call.count) + " of type " + std::to_string(call.type);
    if (call.captured_as > 0) words += " from captured group " + std::to_string(call.captured_as);
    if (collective) {
      const std::string thread = communicator.bindings[peer].substr(communicator.bindings[peer].find(' '));
      words += tessera::detail::text(" in ", call.function, ", op ", static_cast<int>(call.op), " and root ",
                                     call.other, ", at place ", caller().collectives_with[thread]++,
                                     " in the order over all communicators");
    }
    communicator.mail.post(peer, subject_of(call, "-call", false), call.told[peer] = words);
  }
}

/// The calls of one group advance together. They end when their communicator is aborted.
std::function<bool()> poll_of(std::vector<Operation> calls, const Fault& fault) {
  return [calls = std::move(calls), fault]() mutable {
    const std::shared_ptr<Communicator> communicator = calls.front().communicator;
    if (communicator->aborted) return true;
    if (*fault == NcclFault::remote_error) communicator->error = ncclRemoteError;
    if (*fault == NcclFault::stall || communicator->error != ncclSuccess) return false;
    for (auto call = calls.begin(); call != calls.end();) call = advance(*call) ? calls.erase(call) : call + 1;
    return calls.empty();
  };
}

void enqueue_group(std::vector<Operation> calls, const Fault& fault) {
  cudaStream_t stream = calls.front().stream;
  const std::string name = calls.front().function;
  if (calls.front().captured_as == 0) {
    std::ignore = enqueue_polled(stream, name, poll_of(std::move(calls), fault));
    return;
  }
  std::ignore = enqueue_at_each_launch(stream, name, [calls, fault, held = calls.front().communicator->graphs] {
    std::vector<Operation> launched = calls;
    for (Operation& call : launched) announce(call);
    return poll_of(std::move(launched), fault);
  });
}

}  // namespace doubles::nccl
