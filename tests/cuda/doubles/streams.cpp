#include "streams.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <unordered_set>
#include <utility>

#include "memory.hpp"

namespace doubles {
namespace {

struct Schedule {
  std::recursive_mutex lock;
  std::deque<Stream> streams;
  std::vector<Stream*> active;
  std::unordered_set<std::string> names;
};

/// Never destroyed: the destructors of statics still call the runtime.
Schedule& schedule() {
  static auto* const state = new Schedule;
  return *state;
}

thread_local const Work* work_in_hand = nullptr;

bool run_next(Stream& stream) {
  if (stream.backlog.empty() || !is_done(stream.backlog.front().after)) return false;
  watch_memory();
  work_in_hand = &stream.backlog.front();
  const bool finished = work_in_hand->poll();
  work_in_hand = nullptr;
  close_memory();
  if (!finished) return false;
  ++stream.done;
  stream.backlog.pop_front();
  return true;
}

}  // namespace

bool Work::follows(const Stamp& other) const {
  if (other.stream == stamp.stream || other.tick <= other.stream->observed) return true;
  const auto found = after.find(other.stream);
  return found != after.end() && other.tick <= found->second;
}

std::recursive_mutex& big_lock() { return schedule().lock; }

const Work* running_work() { return work_in_hand; }

Stream& new_stream(int gpu, Stream::Kind kind) {
  Stream& stream = schedule().streams.emplace_back(Stream{.gpu = gpu, .kind = kind});
  std::erase_if(schedule().active, [](const Stream* old) { return !old->alive && is_observed(old->clock); });
  schedule().active.push_back(&stream);
  return stream;
}

const std::vector<Stream*>& active_streams() { return schedule().active; }

void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, tick] : from) {
    if (tick > stream->observed) into[stream] = std::max(into[stream], tick);
  }
}

bool is_done(const Clock& clock) {
  return std::ranges::all_of(clock, [](const auto& entry) { return entry.second <= entry.first->done; });
}

bool is_observed(const Clock& clock) {
  return std::ranges::all_of(clock, [](const auto& entry) { return entry.second <= entry.first->observed; });
}

Clock clock_of_gpu(int gpu) {
  Clock all;
  for (const Stream* stream : active_streams()) {
    if (stream->gpu == gpu) merge(all, stream->clock);
  }
  return all;
}

const Clock& clock_of(Stream& stream) {
  if (stream.kind == Stream::Kind::non_blocking) return stream.clock;
  for (const Stream* other : active_streams()) {
    if (other->gpu == stream.gpu && other->kind != stream.kind && other->kind != Stream::Kind::non_blocking)
      merge(stream.clock, other->clock);
  }
  return stream.clock;
}

Stamp submit(Stream& stream, const std::string& name, std::function<bool()> poll) {
  const Stamp stamp{&stream, stream.done + stream.backlog.size() + 1, &*schedule().names.insert(name).first};
  stream.backlog.push_back({stamp, clock_of(stream), std::move(poll)});
  stream.clock[&stream] = stamp.tick;
  make_progress();
  return stamp;
}

void make_progress() {
  for (bool moved = work_in_hand == nullptr; moved;) {
    moved = false;
    for (Stream* stream : active_streams()) {
      while (run_next(*stream)) moved = true;
    }
  }
}

void await(const Clock& clock) {
  const Clock target = clock;  // NOLINT(performance-unnecessary-copy-initialization): others may add to the original.
  while (!is_done(target)) {
    big_lock().unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    big_lock().lock();
    make_progress();
  }
  for (const auto& [stream, tick] : target) stream->observed = std::max(stream->observed, tick);
  release_pinned_memory();
}

}  // namespace doubles
