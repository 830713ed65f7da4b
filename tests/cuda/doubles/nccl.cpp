#include "nccl.hpp"

#include <nccl.h>

#include <array>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>
#include <thread>
#include <tuple>
#include <utility>

#include "nccl_state.hpp"
#include "runtime.hpp"

namespace doubles::nccl {

<<<<<<< HEAD
=======
using Fault = std::shared_ptr<std::atomic<NcclFault>>;

enum class Kind : std::uint8_t { all_reduce, reduce_scatter, broadcast, all_gather, send, recv };

struct Communicator;

/// One call. Ranks tell each other of it when it is launched, and send its data when their streams reach it.
struct Operation {
  const char* function;
  Kind kind;
  const void* send;
  void* receive;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int other;  ///< The root or the peer.
  cudaStream_t stream;
  std::shared_ptr<Communicator> communicator{};
  std::string subject{};
  std::map<int, std::string> told{};  ///< To each peer.
  std::map<int, std::string> heard{};
  std::map<int, std::string> data{};
  int next_peer = 0;
  bool posted = false;
  int captured_as = 0;  ///< Its group's number among those that the communicator has had captured, from 1.
};

struct Communicator {
  Communicator(const std::string& address, int rank, int size) : mail(address, rank), rank(rank), size(size) {}

  Mail mail;
  int rank;
  int size;
  int gpu = 0;
  bool blocking = true;
  std::map<int, std::string> bindings;  ///< The GPU and the thread of each rank that has arrived.
  std::map<std::string, int> calls;     ///< Of each sequence that is matched in order.
  int captured_groups = 0;
  std::shared_ptr<char> graphs = std::make_shared<char>();  ///< Each graph with a call of it has a copy.
  /// What is in progress. It says whether it has ended.
  std::function<bool()> pending;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::atomic<bool> aborted = false;
  std::jthread ticker;  ///< A GPU goes on while its process waits for another.
};

struct Registry {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<Communicator>> alive;
  std::uintptr_t handles = 0;
  std::atomic<int> threads = 0;
};

Registry& registry() {
  static auto* const only = new Registry;
  return *only;
}

struct Thread {
  std::string name = std::to_string(getpid()) + "." + std::to_string(++registry().threads);
  int depth = 0;
  bool initialises = false;
  ncclResult_t group_status = ncclSuccess;
  std::vector<Operation> group;
  std::map<std::string, int> collectives_with;  ///< By thread, over all communicators.
  Fault fault = std::make_shared<std::atomic<NcclFault>>(NcclFault::none);
  std::vector<NcclRecord> log;
};

Thread& caller() {
  static thread_local Thread thread;
  return thread;
}

>>>>>>> next
std::shared_ptr<Communicator> find(ncclComm_t handle, const std::string& function) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().alive.find(handle);
  return expect(found != registry().alive.end(), function + ": no such communicator") ? found->second : nullptr;
}

<<<<<<< HEAD
=======
template <class Visit>
bool with_type(ncclDataType_t type, const Visit& visit) {
  switch (type) {
    case ncclInt8: visit(std::int8_t{}); break;
    case ncclUint8: visit(std::uint8_t{}); break;
    case ncclInt32: visit(std::int32_t{}); break;
    case ncclUint32: visit(std::uint32_t{}); break;
    case ncclInt64: visit(std::int64_t{}); break;
    case ncclUint64: visit(std::uint64_t{}); break;
    case ncclFloat16: visit(tessera::Half{}); break;
    case ncclBfloat16: visit(tessera::BFloat16{}); break;
    case ncclFloat32: visit(float{}); break;
    case ncclFloat64: visit(double{}); break;
    default: return false;
  }
  return true;
}

std::size_t bytes_of(const Operation& call) {
  std::size_t size = 0;
  with_type(call.type, [&](auto value) { size = sizeof(value); });
  return size * call.count;
}

template <class T>
void reduce(const Operation& call, T* out) {
  using W = tessera::Wide<T>;
  const int ranks = call.communicator->size;
  const bool scales = call.op == ncclAvg && tessera::FloatDtype<T>;
  for (int step = 0; step < ranks; ++step) {
    const std::string& terms = call.data.at((step + 1) % ranks);
    for (std::size_t i = 0; i < call.count; ++i) {
      T term;
      std::memcpy(&term, &terms[i * sizeof(T)], sizeof(T));
      const W b = scales ? W(T(W(term) * W(T(1.0 / ranks)))) : W(term);
      const W a = step > 0 ? W(out[i]) : b;
      if (call.op == ncclMin || call.op == ncclMax) {
        out[i] = T(std::isnan(a) || (call.op == ncclMin ? b < a : b > a) ? b : a);
      } else {
        const auto product = a * b;
        out[i] = step == 0 ? T(b) : T(call.op == ncclProd ? product : a + b);
      }
    }
  }
  for (std::size_t i = 0; call.op == ncclAvg && !scales && i < call.count; ++i) out[i] = T(W(out[i]) / W(ranks));
}

void write_result(const Operation& call) {
  const Communicator& communicator = *call.communicator;
  const std::size_t bytes = bytes_of(call);
  if (call.kind == Kind::send || bytes == 0) return;
  if (call.kind == Kind::broadcast && call.other == communicator.rank && call.send == call.receive) return;
  const std::size_t parts = call.kind == Kind::all_gather ? call.data.size() : 1;
  if (!writes(call.receive, parts * bytes)) return;
  for (const auto& [rank, letter] : call.data) {
    const std::size_t at = call.kind == Kind::all_gather ? static_cast<std::size_t>(rank) * bytes : 0;
    if (call.kind > Kind::reduce_scatter) letter.copy(static_cast<char*>(call.receive) + at, bytes);
  }
  if (call.kind <= Kind::reduce_scatter)
    with_type(call.type, [&]<class T>(T) { reduce(call, static_cast<T*>(call.receive)); });
}

/// A send and its receive write to each other, so neither ends before both have started.
std::string subject_of(const Operation& call, const char* part, bool incoming) {
  const bool of_send = call.kind == (incoming ? Kind::recv : Kind::send);
  return call.subject + part + (of_send ? "-sent" : "");
}

/// Runs on the stream, and says whether the call has ended.
bool advance(Operation& call) {
  const Communicator& communicator = *call.communicator;
  if (!std::exchange(call.posted, true)) {
    const bool gives = call.kind != Kind::recv && (call.kind != Kind::broadcast || call.other == communicator.rank);
    const bool scatters = call.kind == Kind::reduce_scatter;
    const std::size_t bytes = gives ? bytes_of(call) : 0;
    std::string own(bytes * (scatters ? communicator.size : 1), '\0');
    if (!own.empty() && reads(call.send, own.size())) std::memcpy(own.data(), call.send, own.size());
    const auto part_for = [&](int rank) { return own.substr(scatters ? rank * bytes : 0, bytes); };
    for (const auto& [peer, words] : call.told)
      communicator.mail.post(peer, subject_of(call, "-data", false), part_for(peer));
    if (call.kind < Kind::send) call.data[communicator.rank] = part_for(communicator.rank);
  }
  // Every runtime call of every rank polls, so a poll stops at the first peer that is not ready.
  for (auto told = call.told.lower_bound(call.next_peer); told != call.told.end(); ++told) {
    const auto& [peer, words] = *told;
    call.next_peer = peer;
    if (!call.heard.contains(peer)) {
      const std::optional<std::string> theirs = communicator.mail.take(peer, subject_of(call, "-call", true));
      if (!theirs) return false;
      if (!expect(*theirs == words, "NCCL ranks disagree: " + words + " meets " + *theirs)) return true;
      call.heard[peer] = *theirs;
    }
    std::optional<std::string> letter = communicator.mail.take(peer, subject_of(call, "-data", true));
    if (!letter) return false;
    call.data[peer] = std::move(*letter);
  }
  write_result(call);
  return true;
}

/// Numbers the call, and tells its peers what they must match.
void announce(Operation& call) {
  Communicator& communicator = *call.communicator;
  const bool collective = call.kind < Kind::send;
  const std::string sequence = collective ? "" : call.function + std::to_string(call.other);
  call.subject = (collective ? "collective-" : "message-") + std::to_string(communicator.calls[sequence]++);
  for (int peer = 0; peer < communicator.size; ++peer) {
    if (collective ? peer == communicator.rank : peer != call.other) continue;
    std::string words = "count " + std::to_string(call.count) + " of type " + std::to_string(call.type);
    if (call.captured_as > 0) words += " from captured group " + std::to_string(call.captured_as);
    if (collective) {
      const std::string thread = communicator.bindings[peer].substr(communicator.bindings[peer].find(' '));
      words += tessera::detail::text(" in ", call.function, ", op ", static_cast<int>(call.op), " and root ",
                                     call.other, ", at place ", caller().collectives_with[thread]++,
                                     " in the order over all communicators");
    }
    communicator.mail.post(peer, subject_of(call, "-call", false), call.told[peer] = words);
  }
}

/// The calls of one group advance together. They end when their communicator is aborted.
std::function<bool()> poll_of(std::vector<Operation> calls, const Fault& fault) {
  return [calls = std::move(calls), fault]() mutable {
    const std::shared_ptr<Communicator> communicator = calls.front().communicator;
    if (communicator->aborted) return true;
    if (*fault == NcclFault::remote_error) communicator->error = ncclRemoteError;
    if (*fault == NcclFault::stall || communicator->error != ncclSuccess) return false;
    for (auto call = calls.begin(); call != calls.end();) call = advance(*call) ? calls.erase(call) : call + 1;
    return calls.empty();
  };
}

/// A captured group is announced at each launch, and meets only the same captured group of its peers.
void enqueue_group(std::vector<Operation> calls, const Fault& fault) {
  cudaStream_t stream = calls.front().stream;
  const std::string name = calls.front().function;
  if (calls.front().captured_as == 0) {
    std::ignore = enqueue_polled(stream, name, poll_of(std::move(calls), fault));
    return;
  }
  std::ignore = enqueue_at_each_launch(stream, name, [calls, fault, held = calls.front().communicator->graphs] {
    std::vector<Operation> launched = calls;
    for (Operation& call : launched) announce(call);
    return poll_of(std::move(launched), fault);
  });
}

>>>>>>> next
/// Blocks for `pending`, or leaves it to `ncclCommGetAsyncError`.
ncclResult_t begin(Communicator& communicator, std::function<bool()> pending) {
  if (!communicator.blocking) {
    communicator.pending = std::move(pending);
    return ncclInProgress;
  }
  while (!pending()) std::this_thread::yield();
  return communicator.error;
}

ncclResult_t launch_group(std::vector<Operation> calls) {
  if (calls.empty()) return ncclSuccess;
  Communicator& communicator = *calls.front().communicator;
  int to_self = 0;
  for (const Operation& call : calls) {
    if (!expect(call.communicator.get() == &communicator && call.stream == calls.front().stream,
                "ncclGroupEnd: this double takes one communicator and one stream in a group"))
      return ncclInvalidUsage;
    if (call.kind >= Kind::send && call.other == communicator.rank) to_self += call.kind == Kind::send ? 1 : -1;
  }
  if (!expect(to_self == 0, "ncclGroupEnd: a send to self needs its receive in the same group"))
    return ncclInvalidUsage;
  const int captured_as = is_capturing(calls.front().stream) ? ++communicator.captured_groups : 0;
  for (Operation& call : calls) {
    call.captured_as = captured_as;
    if (captured_as == 0) announce(call);
  }
  // Without blocking, nothing is on the stream until the caller has seen `ncclSuccess`.
  return begin(communicator, [calls = std::move(calls), fault = caller().fault, polls = 0]() mutable {
    if (++polls == 2) enqueue_group(std::move(calls), fault);
    return polls == 2;
  });
}

bool overlap_is_legal(const Operation& call) {
  if (call.kind >= Kind::send || (call.kind == Kind::broadcast && call.other != call.communicator->rank)) return true;
  const bool gathers = call.kind == Kind::all_gather;
  const bool scatters = call.kind == Kind::reduce_scatter;
  const std::size_t bytes = bytes_of(call);
  const std::size_t own = call.communicator->rank * bytes;
  const std::size_t all = call.communicator->size * bytes;
  const auto send = reinterpret_cast<std::uintptr_t>(call.send);
  const auto receive = reinterpret_cast<std::uintptr_t>(call.receive);
  return send + (scatters ? own : 0) == receive + (gathers ? own : 0) || send + (scatters ? all : bytes) <= receive ||
         receive + (gathers ? all : bytes) <= send;
}

ncclResult_t check(const Operation& call) {
  if (!call.communicator) return ncclInvalidArgument;
  const Communicator& communicator = *call.communicator;
  const auto holds = [&](bool condition, const char* what) {
    return expect(condition, call.function + std::string(": ") + what);
  };
  const bool valid = holds(!communicator.pending, "the communicator is still in progress") &&
                     holds(with_type(call.type, [](auto) {}) && call.op <= ncclAvg, "no such type or operator") &&
                     holds(call.other >= 0 && call.other < communicator.size, "no such rank") &&
                     holds(gpu_of(call.stream) == communicator.gpu, "the stream is of another GPU") &&
                     holds(overlap_is_legal(call), "the buffers overlap, and not as the in-place rule says");
  return valid ? communicator.error.load() : ncclInvalidArgument;
}

ncclResult_t submit(ncclComm_t handle, Operation call) {
  call.communicator = find(handle, call.function);
  const ncclResult_t status = check(call);
  caller().log.push_back({call.function, call.count, call.stream});
  std::ignore = ncclGroupStart();
  if (status != ncclSuccess) caller().group_status = status;
  if (call.count > 0 || call.kind >= Kind::send) caller().group.push_back(std::move(call));
  const ncclResult_t launched = ncclGroupEnd();
  return status != ncclSuccess ? status : launched;
}

/// Says whether all ranks have arrived.
bool gather_bindings(Communicator& communicator) {
  std::set<std::string> gpus;
  for (int peer = 0; peer < communicator.size; ++peer) {
    if (!communicator.bindings.contains(peer)) {
      std::optional<std::string> binding = communicator.mail.take(peer, "binding");
      if (!binding) return false;
      communicator.bindings[peer] = std::move(*binding);
    }
    gpus.insert(communicator.bindings[peer].substr(0, communicator.bindings[peer].find(' ')));
  }
  if (std::ssize(gpus) < communicator.size) communicator.error = ncclInvalidUsage;
  return true;
}

void let_streams_run() {
  int gpus = 0;
  std::ignore = cudaGetDeviceCount(&gpus);
}

}  // namespace doubles::nccl

namespace doubles {

std::vector<NcclRecord>& nccl_log() { return nccl::caller().log; }

void set_nccl_fault(NcclFault fault) { *nccl::caller().fault = fault; }

void set_nccl_version(int code) { nccl::caller().version = code; }

void set_nccl_abort_wait(std::function<void()> wait) { nccl::caller().abort_waits = std::move(wait); }

std::size_t nccl_communicators() {
  const std::scoped_lock lock(nccl::registry().mutex);
  return nccl::registry().alive.size();
}

}  // namespace doubles

namespace nccl = doubles::nccl;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NCCL's names are not in our style.

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array names{"no error",
                             "unhandled cuda error",
                             "unhandled system error",
                             "internal error",
                             "invalid argument",
                             "invalid usage",
                             "remote process exited or there was a network error",
                             "NCCL operation in progress"};
  return names.at(result);
}

const char* ncclGetLastError(ncclComm_t /*handle*/) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  *version = nccl::caller().version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  doubles::Mail::new_address().copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  *handle = nullptr;
  const std::string address(id.internal, strnlen(id.internal, sizeof(id.internal)));
  if (!doubles::expect(rank >= 0 && rank < size && address.starts_with("nccl-double-") &&
                           (config == nullptr || config->magic == 0xcafebeef),
                       "ncclCommInitRankConfig: a bad rank, id or configuration"))
    return ncclInvalidArgument;
  nccl::Thread& thread = nccl::caller();
  thread.initialises = thread.depth > 0;
  const auto communicator = std::make_shared<nccl::Communicator>(address, rank, size);
  communicator->blocking = config == nullptr || config->blocking != 0;
  if (cudaGetDevice(&communicator->gpu) != cudaSuccess) return ncclUnhandledCudaError;
  for (int peer = 0; peer < size && *thread.fault != doubles::NcclFault::absent; ++peer)
    communicator->mail.post(peer, "binding", std::to_string(communicator->gpu) + " " + thread.name);
  if (doubles::Mail::crosses_processes()) {
    communicator->ticker = std::jthread([](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) nccl::let_streams_run();
    });
  }
  {
    const std::scoped_lock lock(nccl::registry().mutex);
    *handle = reinterpret_cast<ncclComm_t>(++nccl::registry().handles);  // NOLINT(performance-no-int-to-ptr)
    nccl::registry().alive[*handle] = communicator;
  }
  return nccl::begin(*communicator, [raw = communicator.get()] { return nccl::gather_bindings(*raw); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* status) {
  const auto communicator = nccl::find(handle, "ncclCommGetAsyncError");
  if (!communicator) return ncclInvalidArgument;
  nccl::let_streams_run();
  if (communicator->pending && communicator->pending()) communicator->pending = nullptr;
  *status = communicator->pending ? ncclInProgress : communicator->error.load();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  const auto communicator = nccl::find(handle, "ncclCommAbort");
  if (!communicator) return ncclInvalidArgument;
  doubles::expect(communicator->graphs.use_count() == 1,
                  "ncclCommAbort: it hangs while a graph holds the communicator");
  if (nccl::caller().abort_waits) nccl::caller().abort_waits();
  communicator->aborted = true;
  communicator->pending = nullptr;
  communicator->ticker = {};
  nccl::let_streams_run();
  communicator->mail.withdraw();
  const std::scoped_lock lock(nccl::registry().mutex);
  nccl::registry().alive.erase(handle);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++nccl::caller().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  nccl::Thread& thread = nccl::caller();
  if (!doubles::expect(thread.depth > 0, "ncclGroupEnd: no group is open")) return ncclInvalidUsage;
  if (--thread.depth > 0) return ncclSuccess;
  std::vector<nccl::Operation> calls = std::exchange(thread.group, {});
  const bool mixed = std::exchange(thread.initialises, false) && !calls.empty();
  if (const ncclResult_t status = std::exchange(thread.group_status, ncclSuccess); status != ncclSuccess) return status;
  if (!doubles::expect(!mixed, "ncclGroupEnd: a group both initialises and communicates")) return ncclInvalidUsage;
  return nccl::launch_group(std::move(calls));
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t handle, cudaStream_t stream) {
  return nccl::submit(handle, {"ncclAllReduce", nccl::Kind::all_reduce, send, receive, count, type, op, 0, stream});
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t handle, cudaStream_t stream) {
  return nccl::submit(handle,
                      {"ncclReduceScatter", nccl::Kind::reduce_scatter, send, receive, count, type, op, 0, stream});
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return nccl::submit(handle,
                      {"ncclBroadcast", nccl::Kind::broadcast, send, receive, count, type, ncclSum, root, stream});
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type, ncclComm_t handle,
                           cudaStream_t stream) {
  return nccl::submit(handle,
                      {"ncclAllGather", nccl::Kind::all_gather, send, receive, count, type, ncclSum, 0, stream});
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return nccl::submit(handle, {"ncclSend", nccl::Kind::send, send, nullptr, count, type, ncclSum, peer, stream});
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return nccl::submit(handle, {"ncclRecv", nccl::Kind::recv, nullptr, receive, count, type, ncclSum, peer, stream});
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
