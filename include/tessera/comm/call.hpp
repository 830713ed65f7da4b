#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/memory/elements.hpp>
#include <tessera/sbp/collective.hpp>
#include <tessera/sbp/sbp.hpp>

// What ranks must agree on when they meet, and what every transport says when they do not.

namespace tessera::detail {

/// In a call's shape: an extent that this rank does not know, or that may differ between ranks.
inline constexpr std::int64_t any_extent = -1;

/// What a rank believes a collective to be.
struct Call {
  Collective kind = Collective::none;
  std::string_view origin{};  ///< The function that the user called.
  const Elements* elements = nullptr;
  Dims shape{};
  ReduceOp op = ReduceOp::sum;
  MeshSbp from{};
  MeshSbp to{};
  std::uint64_t layout = 0;  ///< A hash of what else must agree, such as formats and boundaries.
  int root = -1;             ///< The rank that alone gives or takes, if there is one.
  // The dtype and the device of the user's tensors, if what travels only describes them or stands in for them.
  std::string_view subject{};
  std::string_view subject_device{};
  /// Lets a sum of 16-bit floats travel in 16 bits, where that rounds it more than once. Otherwise it is added in
  /// `float`.
  bool keeps_width = false;
  bool is_in_lockstep = false;  ///< Whether all ranks are known to start it at one place among their blocking calls.

  [[nodiscard]] std::string_view dtype() const { return subject.empty() ? to_string(elements->dtype) : subject; }
  [[nodiscard]] std::string_view device() const { return subject_device.empty() ? elements->device : subject_device; }
  [[nodiscard]] bool is_message() const { return kind == Collective::send || kind == Collective::recv; }

  /// The same call, to the other ranks and in messages, with `carrier` travelling in place of its elements.
  [[nodiscard]] Call carried_by(const Elements& carrier) const {
    Call call = *this;
    call.subject = dtype();
    call.subject_device = device();
    call.elements = &carrier;
    return call;
  }

  /// Whether two ranks' calls are parts of one operation.
  [[gnu::noinline]] friend bool agree(const Call& a, const Call& b) {
    if (a.shape.size() != b.shape.size()) return false;
    for (int axis = 0; axis < a.shape.size(); ++axis)
      if (a.shape[axis] != b.shape[axis] && a.shape[axis] != any_extent && b.shape[axis] != any_extent) return false;
    return (a.is_message() ? b.is_message() : a.kind == b.kind && a.origin == b.origin) && a.dtype() == b.dtype() &&
           a.device() == b.device() && a.op == b.op && a.from == b.from && a.to == b.to && a.layout == b.layout &&
           a.root == b.root;
  }

  [[gnu::cold]] friend std::string to_string(const Call& call) {
    std::string out = text(call.kind);
    if (call.kind == Collective::all_reduce || call.kind == Collective::reduce_scatter ||
        call.kind == Collective::reduce)
      append_all(out, {" (", call.op, ")"});
    if (call.kind != Collective::barrier) {
      append_all(out, {" of ", call.dtype(), " ["});
      const char* comma = "";
      for (const std::int64_t extent : call.shape)
        append_all(out, {std::exchange(comma, ", "), extent == any_extent ? TextPart("?") : TextPart(extent)});
      append_all(out, {"]"});
      if (call.device() != "Cpu") append_all(out, {" on ", call.device()});
    }
    if (!call.from.is_local()) append_all(out, {" from ", call.from, " to ", call.to});
    if (call.root >= 0) append_all(out, {" with root ", call.root});
    return text(out, " in ", call.origin);
  }
};

constexpr std::uint64_t hash_combine(std::uint64_t hash, std::int64_t value) {
  return (hash ^ static_cast<std::uint64_t>(value)) * 0x100000001b3U + 1;
}

/// Checkpoints hold such hashes, so neither function may change.
constexpr std::uint64_t hash_text(std::uint64_t hash, std::string_view letters) {
  for (const char letter : letters) hash = hash_combine(hash, static_cast<unsigned char>(letter));
  return hash_combine(hash, -1);
}

/// Spreads each bit of `hash` over all, so that hashes may be added.
constexpr std::uint64_t mix_bits(std::uint64_t hash) {
  hash = (hash ^ hash >> 32U) * 0x9e3779b97f4a7c15U;
  hash = (hash ^ hash >> 29U) * 0xbf58476d1ce4e5b9U;
  return hash ^ hash >> 32U;
}

/// A hash of all that `agree` compares.
inline std::uint64_t fingerprint(const Call& call) {
  std::uint64_t hash = call.layout;
  const auto add = [&](auto value) { hash = mix_bits(hash_combine(hash, static_cast<std::int64_t>(value))); };
  for (const std::string_view name : {call.origin, call.dtype(), call.device()}) hash = hash_text(hash, name);
  for (const std::int64_t extent : call.shape) add(extent);
  for (const int value : {call.shape.size(), encode(call.from), encode(call.to), call.root}) add(value);
  add(call.kind);
  add(call.op);
  return hash;
}

/// "rank 2" or "ranks [0, 1]".
[[gnu::noinline]] inline std::string ranks_text(const std::vector<int>& ranks) {
  return ranks.size() == 1 ? text("rank ", ranks[0]) : text("ranks ", list_text(ranks));
}

inline constexpr const char* same_calls_remedy = ". Every rank must make the same calls in the same order";

[[gnu::cold]] inline std::string mismatch_text(int rank, const Call& call, int other_rank, const Call& other) {
  Call alike = other;
  alike.layout = call.layout;
  return text(
      "ranks disagree: rank ", rank, " calls ", call, ", but rank ", other_rank, " calls ", other,
      agree(call, alike)
          ? " with another format, placement or set of boundaries, or computed from a tensor of another global shape"
          : "",
      same_calls_remedy);
}

[[gnu::cold]] inline std::string left_schedule_text(int rank, const Call& call, int other_rank) {
  return text("ranks disagree: rank ", rank, " calls ", call, ", but rank ", other_rank,
              " has gone on with the calls of its earlier steps", same_calls_remedy);
}

[[gnu::cold]] inline std::string waiting_text(int rank, const std::vector<int>& group, const Call& call) {
  return text("rank ", rank, " waits among ", ranks_text(group), " for ", call);
}

/// `how` is a verb, such as "returned".
[[gnu::cold]] inline std::string departure_text(int rank, std::string_view how, const std::string& waiting) {
  return text("rank ", rank, " ", how, " while ", waiting, same_calls_remedy);
}

[[gnu::cold]] inline std::string timeout_text(double seconds, const std::string& waiting,
                                              const std::vector<int>& missing, bool arrived = false) {
  return text("time-out after ", seconds, " s: ", waiting, ", and ",
              missing.empty() ? "some rank" : ranks_text(missing),
              arrived ? " started it but has not called Tessera since" : " did not arrive",
              ". If the wait is meant to be that long, raise launch's .timeout");
}

/// For a process that is about to end without unwinding.
[[gnu::cold]] inline void print_last_words(const std::string& message) {
  std::fflush(stdout);
  std::fputs(text("tessera: ", message, "\n").c_str(), stderr);
}

}  // namespace tessera::detail
