#pragma once

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <limits>
#include <string>
#include <string_view>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/world.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera {

/// While one lives, this rank's ops, their backward passes, its collectives and its optimizer steps are timed. Make one
/// on every rank.
class Timeline {
 public:
  /// Starts timing. It does not communicate.
  explicit Timeline(const World& world) : all_(world.placement()), rank_(world.rank()) {}

  /// Writes all ranks' events to one file in Chrome's trace format, which Perfetto and chrome://tracing show. Every
  /// rank calls it, and rank 0 writes.
  void save(const std::string& path) const {
    const detail::Current<detail::EventLog> paused(unlogged_);
    std::int64_t origin = log_.events.empty() ? std::numeric_limits<std::int64_t>::max() : log_.events[0].begin;
    agree(ReduceOp::min, origin);
    std::string mine = events_json(origin);
    auto longest = static_cast<std::int64_t>(mine.size());
    agree(ReduceOp::max, longest);
    mine.resize(static_cast<std::size_t>(longest), ' ');

    std::string all(rank_ == 0 ? mine.size() * all_.ranks().size() : 0, ' ');
    detail::List<detail::Transfer> transfers(all_.ranks().size());
    transfers[0] = {.send = mine.data(), .send_count = longest};
    for (std::size_t peer = 1; rank_ == 0 && peer < transfers.size(); ++peer)
      transfers[peer] = {.receive = all.data() + peer * mine.size(), .receive_count = longest};
    communicator().exchange(mesh_of(all_)->group(), call<std::uint8_t>(), transfers);
    if (rank_ == 0) write(path, detail::text("{\"traceEvents\": [", all.replace(0, mine.size(), mine), "\n]}\n"));
  }

 private:
  [[nodiscard]] detail::Communicator& communicator() const {
    return detail::communicator_of(*mesh_of(all_), "Timeline::save");
  }

  template <class T>
  static detail::Call call(ReduceOp op = ReduceOp::sum) {
    return {Collective::metadata, "Timeline::save", &detail::elements_of<Cpu, T>, {}, op};
  }

  void agree(ReduceOp op, std::int64_t& value) const {
    const detail::Segment whole{&value, &value, 1};
    communicator().all_reduce(mesh_of(all_)->group(), call<std::int64_t>(op), {&whole, 1});
  }

  static std::string quoted(std::string_view name) {
    std::string out = "\"";
    for (const char letter : name)
      out += letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ' ? '_' : letter;
    return out + '"';
  }

  static std::string microseconds(std::int64_t nanoseconds) {
    std::array<char, 32> digits{};
    std::snprintf(digits.data(), digits.size(), "%.3f", static_cast<double>(nanoseconds) / 1e3);
    return digits.data();
  }

  [[nodiscard]] std::string events_json(std::int64_t origin) const {
    std::string out = detail::text(rank_ == 0 ? "\n" : ",\n", R"({"ph": "M", "name": "process_name", "pid": )", rank_,
                                   R"(, "args": {"name": "rank )", rank_, R"("}})");
    for (const detail::Event& event : log_.events) {
      out += detail::text(",\n", R"({"ph": "X", "cat": )", quoted(event.category), R"(, "name": )", quoted(event.name),
                          R"(, "pid": )", rank_, R"(, "tid": 0, "ts": )", microseconds(event.begin - origin),
                          R"(, "dur": )", microseconds(std::max<std::int64_t>(event.end - event.begin, 0)), "}");
    }
    return out;
  }

  static void write(const std::string& path, const std::string& contents) {
    std::FILE* file = std::fopen(path.c_str(), "w");
    const bool written = file != nullptr && std::fputs(contents.c_str(), file) >= 0;
    if (file == nullptr || std::fclose(file) != 0 || !written)
      detail::fail("Timeline::save: cannot write ", path, ": ", std::strerror(errno));
  }

  Placement<1> all_;
  int rank_;
  mutable detail::EventLog log_;       // Ops append to it, also while the timeline is const.
  mutable detail::EventLog unlogged_;  // Takes the events of `save` itself.
  detail::Current<detail::EventLog> current_{log_};
};

}  // namespace tessera
