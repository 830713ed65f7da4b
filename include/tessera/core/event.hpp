#pragma once

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <string_view>

#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera::detail {

/// Something that a rank did. Times are nanoseconds of the wall clock, which ranks in different processes share.
struct Event {
  std::string_view category;
  std::string_view name;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

struct TESSERA_VISIBLE EventLog {
  List<Event> events;
  /// A pointer, so that only a program which makes a log compiles it.
  void (*add)(EventLog& log, const Event& event) = [](EventLog& log, const Event& event) {
    log.events.push_back(event);
  };
};

/// Logs its own lifetime if the rank has a `Timeline`; otherwise it costs a load and a branch. The texts must be
/// static.
class ScopedEvent {
 public:
  ScopedEvent(std::string_view category, std::string_view name) : log_(current<EventLog>()) {
    if (log_ != nullptr) [[unlikely]]
      open(category, name);
  }
  ScopedEvent(const ScopedEvent&) = delete;
  ScopedEvent& operator=(const ScopedEvent&) = delete;
  ~ScopedEvent() {
    if (log_ != nullptr) [[unlikely]]
      log_->events[index_].end = now();
  }

 private:
  [[gnu::noinline]] static std::int64_t now() {
    std::timespec time{};
    std::timespec_get(&time, TIME_UTC);
    return std::int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
  }

  [[gnu::noinline]] void open(std::string_view category, std::string_view name) {
    index_ = log_->events.size();
    log_->add(*log_, {category, name, now()});
  }

  EventLog* log_;
  std::size_t index_ = 0;
};

}  // namespace tessera::detail
