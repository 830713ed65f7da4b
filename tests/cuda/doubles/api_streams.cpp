// The runtime's functions for streams and events.

#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "driver.hpp"

struct CUevent_st {
  int gpu;
  doubles::Clock clock{};
  bool asked = false;
  doubles::CapturePoint captured{};
};

namespace doubles {
namespace {

cudaError_t on_event(std::string_view name, cudaEvent_t event, const std::function<cudaError_t()>& body) {
  return api(name, [&] { return driver().events.contains(event) ? body() : misuse(name, "not a live event"); });
}

/// For the calls that ask how far a stream is, or wait for it.
cudaError_t on_running_stream(std::string_view name, cudaStream_t stream,
                              const std::function<cudaError_t(Stream&)>& body) {
  return on_stream(name, stream, [&](Stream& queue) {
    const CapturePoint* point = capture_point(queue);
    return point != nullptr ? break_capture(*point->capture, name, "the stream is capturing") : body(queue);
  });
}

/// Likewise for an event.
cudaError_t on_running_event(std::string_view name, cudaEvent_t event, const std::function<cudaError_t()>& body) {
  return on_event(name, event, [&] {
    return event->captured.capture ? break_capture(*event->captured.capture, name, "the event was captured") : body();
  });
}

/// Work is never done when first asked about, so that callers meet both answers.
cudaError_t query(const void* subject, const Clock& clock, bool asked_before) {
  if (!is_observed(clock) && !(asked_before && is_done(clock))) {
    caller.polled = subject;
    return cudaErrorNotReady;
  }
  if (std::exchange(caller.polled, nullptr) == subject) ++caller.counts.host_waits;
  await(clock);
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  return greatest != nullptr ? answer(__func__, greatest, -5) : cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return api(__func__, [&] {
    const auto kind = flags == cudaStreamNonBlocking ? Stream::Kind::non_blocking : Stream::Kind::blocking;
    *stream = reinterpret_cast<cudaStream_t>(&new_stream(caller.gpu, kind));
    ++driver().streams;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return on_running_stream(__func__, stream, [](Stream& queue) {
    if (queue.kind == Stream::Kind::legacy) return misuse("cudaStreamDestroy", "the default stream has no owner");
    queue.alive = false;
    --driver().streams;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* gpu) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    *gpu = queue.gpu;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_running_stream(__func__, stream, [](Stream& queue) { return block_until(clock_of(queue)); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return on_running_stream(__func__, stream, [](Stream& queue) {
    const std::uint64_t queued = queue.done + queue.backlog.size();
    return query(&queue, clock_of(queue), std::exchange(queue.asked, queued) == queued);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    if (!driver().events.contains(event)) return misuse("cudaStreamWaitEvent", "not a live event");
    if (event->captured.capture || capture_point(queue) != nullptr) return wait_in_capture(queue, event->captured);
    merge(queue.clock, event->clock);
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return api(__func__, [&] {
    *event = *driver().events.insert(new CUevent_st{caller.gpu}).first;
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return on_event(__func__, event, [&] {
    driver().events.erase(event);
    delete event;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    if (!driver().events.contains(event)) return misuse("cudaEventRecord", "not a live event");
    if (event->gpu != queue.gpu) return misuse("cudaEventRecord", "the event and the stream are of different devices");
    *event = {event->gpu, clock_of(queue)};
    if (const CapturePoint* point = capture_point(queue)) event->captured = *point;
    return cudaSuccess;
  });
}

/// Each piece of work takes a millisecond.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return on_running_event(__func__, end, [&] {
    if (!is_observed(end->clock)) return cudaErrorNotReady;
    *ms = 0;
    for (const auto& [stream, tick] : end->clock) *ms += static_cast<float>(tick);
    for (const auto& [stream, tick] : start->clock) *ms -= static_cast<float>(tick);
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return on_running_event(__func__, event,
                          [&] { return query(event, event->clock, std::exchange(event->asked, true)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return on_running_event(__func__, event, [&] { return block_until(event->clock); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace doubles
