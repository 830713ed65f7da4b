#include "runtime.hpp"

#include <cxxabi.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "driver.hpp"
#include "ledger.hpp"
#include "memory.hpp"
#include "streams.hpp"

namespace doubles {
namespace {

/// Has a value while `violations_of` listens.
std::optional<std::string>& heard_violations() {
  static auto* const heard = new std::optional<std::string>;
  return *heard;
}

const std::string& kernel_name(const std::type_info& kernel) {
  static auto* const names = new std::map<const std::type_info*, std::string>;
  std::string& name = (*names)[&kernel];
  if (name.empty()) {
    const std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(kernel.name(), nullptr, nullptr, nullptr),
                                                       std::free);
    name = std::string("kernel ") + (plain ? plain.get() : kernel.name());
  }
  return name;
}

void wait_for_room(cudaStream_t stream) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    const std::scoped_lock lock(big_lock());
    if (stream_of(stream).backlog.size() < driver().hardware.queue) return;
    make_progress();
  }
}

}  // namespace

void violation(const std::string& what) {
  const std::scoped_lock lock(big_lock());
  if (std::optional<std::string>& heard = heard_violations()) {
    *heard += what + '\n';
    return;
  }
  std::fprintf(stderr, "CUDA contract violated: %s\n", what.c_str());
  std::abort();
}

bool expect(bool holds, const std::string& what) {
  if (!holds) violation(what);
  return holds;
}

std::string violations_of(const std::function<void()>& body) {
  const auto listen = [](std::optional<std::string> next) {
    const std::scoped_lock lock(big_lock());
    close_memory();
    return std::exchange(heard_violations(), std::move(next)).value_or("");
  };
  listen("");
  try {
    body();
  } catch (...) {
    // The call that broke a contract also returns an error, which its caller may throw.
    std::string heard = listen({});
    if (heard.empty()) throw;
    return heard;
  }
  return listen({});
}

cudaError_t enqueue_polled(cudaStream_t stream, const std::string& name, std::function<bool()> poll) {
  return on_stream(name, stream, [&](Stream& queue) {
    if (queue.gpu != caller.gpu) return misuse(name, "the stream is not of the current device");
    ++caller.counts.launches;
    if (Ledger* ledger = Ledger::active()) ledger->add_launch();
    caller.polled = nullptr;
    if (capture_point(queue) != nullptr)
      return add_node(queue, [name, poll](Stream& lane) { submit(lane, name, poll); });
    submit(queue, name, std::move(poll));
    return cudaSuccess;
  });
}

cudaError_t enqueue(cudaStream_t stream, const std::string& name, std::function<void()> work) {
  return enqueue_polled(stream, name, [work = std::move(work)] {
    work();
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const std::type_info& kernel, const void* arguments, std::size_t bytes,
                   std::int64_t threads, void (*thread)(const void*, std::int64_t)) {
  wait_for_room(stream);
  if (skips_kernel(arguments, bytes)) threads = 0;
  std::vector<std::uintptr_t> words(bytes / sizeof(std::uintptr_t) + 1);
  std::memcpy(words.data(), arguments, bytes);
  const std::scoped_lock lock(big_lock());
  for (std::uintptr_t& word : words) word = seen_from_device(word);
  // A thread that depends on either neighbour goes wrong in this order.
  return enqueue(stream, kernel_name(kernel), [=, words = std::move(words)] {
    for (std::int64_t i = 0; i < threads; i += 2) thread(words.data(), i);
    for (std::int64_t i = threads / 2 * 2 - 1; i > 0; i -= 2) thread(words.data(), i);
  });
}

bool skips_kernel(const void* arguments, std::size_t bytes) {
  Ledger* ledger = Ledger::active();
  const std::scoped_lock lock(big_lock());
  if (ledger != nullptr) ledger->add_kernel(arguments, bytes);
  return ledger != nullptr;
}

bool touches(std::initializer_list<Touch> ranges) {
  Ledger* ledger = Ledger::active();
  for (const auto& [data, bytes, write] : ranges) {
    if (ledger != nullptr) {
      ledger->add_range(data, bytes);
    } else if (!(write ? writes(const_cast<void*>(data), bytes) : reads(data, bytes))) {
      return false;
    }
  }
  return ledger == nullptr;
}

int gpu_of(cudaStream_t stream) {
  const std::scoped_lock lock(big_lock());
  return stream_of(stream).gpu;
}

void fail_next(const std::string& name, cudaError_t status) {
  caller.failing_call = std::hash<std::string_view>{}(name);
  caller.failure = status;
}

Counts& counts() { return caller.counts; }

Resources resources() {
  const std::scoped_lock lock(big_lock());
  Resources alive{0, bytes_in_use(Allocation::pinned), driver().streams, driver().events.size(), live_graphs()};
  for (int gpu = 0; gpu < driver().hardware.gpus; ++gpu) alive.device_bytes += bytes_in_use(gpu);
  return alive;
}

std::set<int> contexts() {
  const std::scoped_lock lock(big_lock());
  return driver().contexts;
}

Machine::Machine(const Hardware& hardware) {
  const std::scoped_lock lock(big_lock());
  previous_ = std::exchange(driver().hardware, hardware);
  driver().contexts.clear();
  caller.gpu = 0;
}

Machine::~Machine() {
  const std::scoped_lock lock(big_lock());
  driver().hardware = previous_;
  caller.gpu = 0;
}

}  // namespace doubles
