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

std::shared_ptr<Communicator> find(ncclComm_t handle, const std::string& function) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().alive.find(handle);
  return expect(found != registry().alive.end(), function + ": no such communicator") ? found->second : nullptr;
}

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
