#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <vector>

namespace benchmark {

/// The median seconds of each job. Jobs take turns, after one round to warm up, so all see the same machine.
inline std::vector<double> median_seconds(const std::vector<std::function<void()>>& jobs, int rounds) {
  using Clock = std::chrono::steady_clock;
  std::vector<std::vector<double>> samples(jobs.size());
  for (int round = 0; round <= rounds; ++round) {
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      const Clock::time_point start = Clock::now();
      jobs[job]();
      if (round > 0) samples[job].push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::sort(times.begin(), times.end());
    medians.push_back((times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2);
  }
  return medians;
}

/// Zeros would flatter a kernel: they draw less power.
inline void fill_randomly(float* values, std::int64_t count) {
  std::minstd_rand engine;
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::generate_n(values, count, [&] { return uniform(engine); });
}

}  // namespace benchmark
