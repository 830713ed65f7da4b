#pragma once

// Streams as queues, and vector clocks that say which work is ordered before which.

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace doubles {

struct Stream;

/// For each stream, how many of its pieces of work come before.
using Clock = std::map<Stream*, std::uint64_t>;

/// Names a piece of work: the `tick`th of its stream.
struct Stamp {
  Stream* stream;
  std::uint64_t tick;
  const std::string* name;
};

struct Work {
  Stamp stamp;
  Clock after;
  std::function<bool()> poll;

  /// Whether events, or waits of the host, put `other` first.
  bool follows(const Stamp& other) const;
};

/// Never freed, so that clocks and stale handles stay safe to follow.
struct Stream {
  enum class Kind { legacy, blocking, non_blocking };

  int gpu = 0;
  Kind kind = Kind::non_blocking;
  bool alive = true;
  std::uint64_t done = 0;
  std::uint64_t observed = 0;  ///< The work that the host knows to be done. All threads share this knowledge.
  std::uint64_t asked = 0;     ///< The work that a query has asked about.
  Clock clock{};
  std::deque<Work> backlog{};
};

/// The lock over all state of the double.
std::recursive_mutex& big_lock();

/// The work that the calling thread is running, or null in host code.
const Work* running_work();

Stream& new_stream(int gpu, Stream::Kind kind);

/// The streams that are alive, or have work that the host has not seen end.
const std::vector<Stream*>& active_streams();

void merge(Clock& into, const Clock& from);
bool is_done(const Clock& clock);
bool is_observed(const Clock& clock);

/// All that is queued on a GPU.
Clock clock_of_gpu(int gpu);

/// What new work on `stream` would follow, the legacy stream's implicit order included.
const Clock& clock_of(Stream& stream);

Stamp submit(Stream& stream, const std::string& name, std::function<bool()> poll);

/// Runs all work that can run.
void make_progress();

/// Blocks until `clock` is done, which the host then knows. The caller holds the lock, once.
void await(const Clock& clock);

}  // namespace doubles
