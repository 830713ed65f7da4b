#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/runtime/memory_pool.hpp>
#include <tessera/device/cpu/runtime/task_shares.hpp>
#include <tessera/device/cpu/runtime/thread_pool.hpp>

namespace tessera::detail {

[[gnu::noinline]] inline std::shared_ptr<MemoryPool> make_memory_pool() { return std::make_shared<MemoryPool>(); }

/// Gives the calling thread a thread pool and a memory pool for a scope. `launch` makes one for each rank; without
/// one, kernels run on the calling thread alone and share one pool of the process.
class TESSERA_VISIBLE CpuRuntime {
 public:
  explicit CpuRuntime(int threads, bool spin = true)
      : threads_(threads, spin), shares_(threads_.size()), current_(*this) {}

  ThreadPool& threads() { return threads_; }
  TaskShares& shares() { return shares_; }
  [[nodiscard]] const std::shared_ptr<MemoryPool>& memory() const { return memory_; }

 private:
  std::shared_ptr<MemoryPool> memory_ = make_memory_pool();
  ThreadPool threads_;
  TaskShares shares_;
  Current<CpuRuntime> current_;
};

TESSERA_PROCESS_WIDE inline const std::shared_ptr<MemoryPool>& host_memory() {
  if (const CpuRuntime* runtime = current<CpuRuntime>()) return runtime->memory();
  static const auto shared = make_memory_pool();
  return shared;
}

/// The threads that a parallel region started here would have: 1 inside another region, or in a forked child.
inline int thread_count() {
  CpuRuntime* runtime = current<CpuRuntime>();
  return runtime == nullptr || !runtime->threads().available() ? 1 : runtime->threads().size();
}

/// While one is `current`, it runs the rank's parallel regions, to time them. Threads then keep to their own tasks, so
/// the times show how the work is divided, even where the threads have to share a few cores.
struct TESSERA_VISIBLE RegionWatch {
  FunctionRef<void(ThreadPool&, FunctionRef<void(int)> job)> run;
};

/// How many of the threads after it a thread offers to help. Asking all would take time that grows with their number.
inline int helped_neighbours() { return current<RegionWatch>() != nullptr ? 0 : 3; }

/// Calls `body(task, thread)` for each of `tasks`, dealt as `TaskShares` says. `thread` is below both `tasks`
/// and `thread_count()`, and serves to index scratch memory; for results to repeat, they must not depend on it.
[[gnu::noinline]] inline void parallel_tasks(std::int64_t tasks, FunctionRef<void(std::int64_t, int)> body) {
  const int threads = thread_count();
  if (tasks <= 1 || threads == 1) {
    for (std::int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  CpuRuntime& runtime = *current<CpuRuntime>();
  runtime.shares().deal(tasks);
  const auto job = [&, helped = helped_neighbours()](int thread) {
    if (thread < tasks) runtime.shares().work(thread, helped, body);
  };
  if (const RegionWatch* watch = current<RegionWatch>()) return watch->run(runtime.threads(), job);
  runtime.threads().run(job);
}

/// Into how many parts to cut `count` items so that each thread has one, of `grain` items or more.
inline std::int64_t part_count(std::int64_t count, std::int64_t grain) {
  return count < 2 * grain ? 1 : std::min<std::int64_t>(thread_count(), count / std::max<std::int64_t>(grain, 1));
}

/// Like `part_count`, but with several parts a thread where they stay long, so that a fast one can take another's.
inline std::int64_t task_count(std::int64_t count, std::int64_t grain) {
  const std::int64_t parts = part_count(count, grain);
  return parts == 1 ? 1 : parts * std::clamp<std::int64_t>(count / parts / std::max<std::int64_t>(2 * grain, 1), 1, 16);
}

/// Calls `body(range)` on balanced parts of [0, count), none shorter than `grain`.
[[gnu::noinline]] inline void parallel_for(std::int64_t count, std::int64_t grain, FunctionRef<void(Range)> body) {
  if (count <= 0) return;
  const std::int64_t parts = task_count(count, grain);
  if (parts == 1) {
    body({0, count});
  } else {
    parallel_tasks(parts, [&](std::int64_t part, int) { body(balanced_part({0, count}, parts, part)); });
  }
}

}  // namespace tessera::detail
