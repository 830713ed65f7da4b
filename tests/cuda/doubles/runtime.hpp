#pragma once

// A stand-in for the CUDA runtime that runs on the host and enforces the runtime's contracts. This is what tests and
// the doubles of other libraries see of it, besides the functions of the real <cuda_runtime_api.h>.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <typeinfo>

namespace doubles {

/// Reports a broken contract: prints it and aborts, unless `violations_of` is listening.
void violation(const std::string& what);

/// A violation unless `holds`, which it returns.
bool expect(bool holds, const std::string& what);

/// What any thread violates while `body` runs, one message a line.
std::string violations_of(const std::function<void()>& body);

/// Queues `work` on a live stream of the current device. It runs at once unless the stream is stuck, and otherwise on
/// whichever thread finds it ready. All work runs under one lock.
cudaError_t enqueue(cudaStream_t stream, const std::string& name, std::function<void()> work);

/// Queues work that waits for peers. The stream is stuck until `poll`, which every runtime call repeats, returns true.
cudaError_t enqueue_polled(cudaStream_t stream, const std::string& name, std::function<bool()> poll);

/// Whether work on the stream is recorded into a graph. `enqueue` and the like then run a copy of it at each launch.
bool is_capturing(cudaStream_t stream);

/// For a capturing stream. Each launch of the graph calls `make_poll` on its thread, and queues the result.
cudaError_t enqueue_at_each_launch(cudaStream_t stream, const std::string& name,
                                   std::function<std::function<bool()>()> make_poll);

/// Queues a kernel, whose accesses are learnt from page faults. Its `threads` get a copy of the `arguments`.
cudaError_t launch(cudaStream_t stream, const std::type_info& kernel, const void* arguments, std::size_t bytes,
                   std::int64_t threads, void (*thread)(const void* arguments, std::int64_t index));

/// For use inside work. Checks that the range lies in one allocation that the stream's GPU can reach, and that other
/// streams' uses of it are ordered before this one. If true, the work may touch the range until it returns.
bool reads(const void* data, std::size_t bytes);
bool writes(void* data, std::size_t bytes);

struct Touch {
  const void* data;
  std::size_t bytes;
  bool write = false;
};

/// The same for all the ranges of a piece of work; one that is read and written is listed twice. In the counting mode
/// it counts them and returns false, where `reads` and `writes` are violations.
bool touches(std::initializer_list<Touch> ranges);

/// For a kernel's launch. In the counting mode, counts the kernel's bytes and returns true: its threads must not run.
bool skips_kernel(const void* arguments, std::size_t bytes);

/// Stale bytes in a kernel's padding could pass for pointers.
template <class T>
void clear_padding([[maybe_unused]] T& arguments) {
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&arguments);
#endif
}

bool is_device_memory(const void* data);
int gpu_of(cudaStream_t stream);

/// Makes the calling thread's next call of the runtime function `name` return `status`.
void fail_next(const std::string& name, cudaError_t status);

struct Counts {
  std::int64_t launches = 0;
  std::int64_t copies = 0;
  std::int64_t host_waits = 0;   ///< Calls that block, and queries that are repeated until they succeed.
  std::int64_t allocations = 0;  ///< Of device and of pinned memory.
  std::int64_t graphs = 0;       ///< Launches of them. Their nodes count once, when they are recorded.
};

/// What the calling thread has asked for.
Counts& counts();

struct Resources {
  std::size_t device_bytes = 0;
  std::size_t pinned_bytes = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t graphs = 0;

  bool operator==(const Resources&) const = default;
};

/// What is alive in the process.
Resources resources();

/// The GPUs that have got a context since the `Machine` was made, as `cudaSetDevice` gives them one.
std::set<int> contexts();

struct Hardware {
  int gpus = 8;
  std::size_t memory = std::size_t{16} << 30;  ///< Bytes on each GPU.
  int multiprocessors = 4;
  std::size_t queue = 1024;  ///< A kernel's launch blocks while its stream has this much work waiting.
};

/// Sets the hardware for a scope. Outside any, the variable TESSERA_DOUBLE_GPUS may give the number of GPUs.
class Machine {
 public:
  explicit Machine(const Hardware& hardware);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine();

 private:
  Hardware previous_;
};

}  // namespace doubles
