#pragma once

// Runs steps of any size without their arithmetic, and counts what they ask of a GPU. ledger.hpp gives the method.

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/device/cuda/runtime.hpp>

#include <cuda/doubles/ledger.hpp>
#include <cuda/doubles/runtime.hpp>

namespace doubles {

struct Report {
  std::map<std::string, Tally> by_op;
  Tally total;

  void print(const char* title) const {
    const auto row = [](const std::string& name, const Tally& tally) {
      std::printf("%-42s %8lld %7lld %10.3f %8.3f\n", name.c_str(), static_cast<long long>(tally.launches),
                  static_cast<long long>(tally.copies), static_cast<double>(tally.bytes) / 1e9,
                  static_cast<double>(tally.peak) / 1e9);
    };
    std::printf("\n%-42s %8s %7s %10s %8s\n", title, "launches", "copies", "traffic GB", "peak GB");
    for (const auto& [name, tally] : by_op) row(name, tally);
    row("all", total);
  }
};

/// Make it first thing in a `launch` of one rank. From then on no kernel runs, and the host reads zeros from the GPU.
class Counting final : tessera::detail::PoolObserver {
 public:
  Counting() = default;
  Counting(const Counting&) = delete;
  Counting& operator=(const Counting&) = delete;
  ~Counting() override { drop_verdicts(); }

  /// What `step` asks for.
  Report count(const std::function<void()>& step) {
    log_.events = {};
    ledger_.by_op.clear();
    step();
    Report report{std::move(ledger_.by_op), {}};
    for (const auto& [name, tally] : report.by_op) {
      report.total = {report.total.launches + tally.launches, report.total.copies + tally.copies,
                      report.total.bytes + tally.bytes, std::max(report.total.peak, tally.peak)};
    }
    drop_verdicts();
    return report;
  }

 private:
  /// Deferred checks have judged zeros.
  static void drop_verdicts() {
    try {
      tessera::detail::cuda_runtime().synchronize();
    } catch (const tessera::Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  void allocated(const void* block, std::size_t bytes) override { ledger_.allocated(block, bytes); }
  void released(const void* block) override { ledger_.released(block); }

  /// The innermost event that has not ended.
  [[nodiscard]] std::string op() const {
    for (std::size_t i = log_.events.size(); i-- > 0;) {
      const tessera::detail::Event& event = log_.events[i];
      if (event.end == 0) return std::string(event.name) + (event.category == "backward" ? ", backward" : "");
    }
    return "between ops";
  }

  Machine machine_{{.gpus = 1, .memory = std::size_t{80} << 30, .multiprocessors = 132}};  // An H100.
  tessera::detail::EventLog log_;
  Ledger ledger_{[this] { return op(); }};
  tessera::detail::Current<tessera::detail::EventLog> logging_{log_};
  tessera::detail::Current<PoolObserver> observing_{*this};
};

}  // namespace doubles
