#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <ctime>
#include <map>
#include <string>
#include <vector>

#include <tessera/core/event.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/device/cpu/runtime.hpp>

// How a step's work is divided among a rank's threads. All times are a thread's own CPU time, so 64 threads can be
// studied on two cores. What the threads would lose to each other in memory bandwidth does not show.

namespace benchmark {

/// What the rank's thread did alone, or one parallel region.
struct Stretch {
  std::string op;
  bool is_serial;
  std::vector<double> ms;  ///< Of each thread.
};

/// Records the stretches of the calling rank while it lives.
class StretchRecorder : tessera::detail::EventLog {
 public:
  StretchRecorder() {
    add = [](EventLog& log, const tessera::detail::Event& event) {
      auto& recorder = static_cast<StretchRecorder&>(log);
      recorder.end_serial_stretch();
      recorder.events.push_back(event);
      recorder.op_ = tessera::detail::text(event.category, " ", event.name);
      recorder.since_ = thread_ms();
    };
  }

  std::vector<Stretch> finish() {
    end_serial_stretch();
    return stretches_;
  }

 private:
  static double thread_ms() {
    std::timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return 1e3 * static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_nsec);
  }

  void end_serial_stretch() { stretches_.push_back({op_, true, {thread_ms() - since_}}); }

  struct RunRegion {
    StretchRecorder* recorder;

    void operator()(tessera::detail::ThreadPool& pool, tessera::detail::FunctionRef<void(int)> job) const {
      recorder->end_serial_stretch();
      std::vector<double> ms(static_cast<std::size_t>(pool.size()));
      pool.run([&](int thread) {
        const double start = thread_ms();
        job(thread);
        ms[static_cast<std::size_t>(thread)] = thread_ms() - start;
      });
      recorder->stretches_.push_back({recorder->op_, false, ms});
      recorder->since_ = thread_ms();
    }
  };

  std::vector<Stretch> stretches_;
  std::string op_ = "before the first op";
  RunRegion run_region_{this};
  tessera::detail::RegionWatch watch_{run_region_};
  tessera::detail::Current<tessera::detail::RegionWatch> watching_{watch_};
  tessera::detail::Current<EventLog> logging_{*this};
  double since_ = thread_ms();
};

/// The longest of many noisy times would be too long, so each is the least of `rounds` steps.
inline std::vector<Stretch> least_stretches(tessera::detail::FunctionRef<void()> step, int rounds) {
  step();  // The optimizer makes its state.
  std::vector<Stretch> least;
  for (int round = 0; round < rounds; ++round) {
    StretchRecorder recorder;
    step();
    const std::vector<Stretch> stretches = recorder.finish();
    if (round == 0) least = stretches;
    tessera::require(stretches.size() == least.size(), "the steps differ in their parallel regions");
    for (std::size_t i = 0; i < least.size(); ++i)
      for (std::size_t thread = 0; thread < least[i].ms.size(); ++thread)
        least[i].ms[thread] = std::min(least[i].ms[thread], stretches[i].ms.at(thread));
  }
  return least;
}

/// Prints each parallel region, then each op, and last the step: the milliseconds of all threads, those of one thread
/// alone, and those of the longest path, which has the longest thread of each region.
inline void print_division(const std::vector<Stretch>& stretches) {
  struct Times {
    double work = 0, serial = 0, path = 0;
  };
  std::map<std::string, Times> ops;
  Times step;
  std::printf("%-32s %10s %10s %10s\n", "region of", "work", "longest", "its share");
  for (const Stretch& stretch : stretches) {
    double work = 0;
    for (const double ms : stretch.ms) work += ms;
    const double longest = *std::max_element(stretch.ms.begin(), stretch.ms.end());
    if (!stretch.is_serial)
      std::printf("%-32s %10.3f %10.3f %9.1f%%\n", stretch.op.c_str(), work, longest, 100 * longest / work);
    for (Times* times : {&ops[stretch.op], &step}) {
      times->work += work;
      times->serial += stretch.is_serial ? work : 0;
      times->path += longest;
    }
  }
  const auto print = [](const std::string& name, const Times& times) {
    std::printf("%-32s %10.2f %10.2f %10.2f %10.1f\n", name.c_str(), times.work, times.serial, times.path,
                times.work / times.path);
  };
  std::printf("\n%-32s %10s %10s %10s %10s\n", "op", "work", "serial", "path", "speed-up");
  for (const auto& [name, times] : ops) print(name, times);
  print("step", step);
}

}  // namespace benchmark
