#pragma once

// Each unit of Cuda tests starts with this.

#include <cuda_runtime_api.h>
#include <doctest/doctest.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/runtime.hpp>

#include "support/sweep.hpp"
#endif

namespace tessera::test {

#ifdef TESSERA_TEST_DOUBLES

#ifdef TESSERA_TEST_QUICK
inline const auto layouts_on_each_mesh = sweep_limit = 6;
#endif

/// Runs after the destructors of statics and thread-locals.
[[gnu::destructor]] inline void check_for_leaks() {
  const doubles::Resources left = doubles::resources();
  if (left == doubles::Resources{}) return;
  std::fprintf(stderr, "%zu device bytes, %zu pinned bytes, %zu streams, %zu events and %zu graphs were never freed\n",
               left.device_bytes, left.pinned_bytes, left.streams, left.events, left.graphs);
  std::abort();
}

#else

/// Ends the program with the status that ctest shows as "Skipped" when a case needs a GPU and there is none.
struct NeedsGpu : doctest::IReporter {
  explicit NeedsGpu(const doctest::ContextOptions&) {}

  void test_case_start(const doctest::TestCaseData& test) override {
    int gpus = 0;
    if (std::string_view(test.m_test_suite) == "no gpu" || (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0))
      return;
    std::puts("Skipped: there is no GPU.");
    std::exit(77);
  }

  void report_query(const doctest::QueryData&) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats&) override {}
  void test_case_reenter(const doctest::TestCaseData&) override {}
  void test_case_end(const doctest::CurrentTestCaseStats&) override {}
  void test_case_exception(const doctest::TestCaseException&) override {}
  void subcase_start(const doctest::SubcaseSignature&) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData&) override {}
  void log_message(const doctest::MessageData&) override {}
  void test_case_skipped(const doctest::TestCaseData&) override {}
};

inline const int needs_gpu = doctest::registerReporter<NeedsGpu>("needs_gpu", 0, false);

#endif

}  // namespace tessera::test
