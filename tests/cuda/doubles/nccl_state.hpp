#pragma once

// What the two halves of the NCCL double share: its calls in nccl.cpp, and their work on a stream in nccl_work.cpp.

#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <tessera/core/dtype.hpp>

#include "nccl.hpp"
#include "nccl_mail.hpp"

namespace doubles::nccl {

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

inline Registry& registry() {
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
  int version = NCCL_VERSION_CODE;
  std::function<void()> abort_waits;
};

inline Thread& caller() {
  static thread_local Thread thread;
  return thread;
}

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

inline std::size_t bytes_of(const Operation& call) {
  std::size_t size = 0;
  with_type(call.type, [&](auto value) { size = sizeof(value); });
  return size * call.count;
}

/// Numbers the call, and tells its peers what they must match.
void announce(Operation& call);

/// A captured group is announced at each launch, and meets only the same captured group of its peers.
void enqueue_group(std::vector<Operation> calls, const Fault& fault);

}  // namespace doubles::nccl
