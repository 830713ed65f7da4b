#pragma once

// Stream capture, as the runtime's other functions see it. Work on a capturing stream is recorded and does not run.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "streams.hpp"

namespace doubles {

struct Capture;

/// A place in a capture. Each stream that has joined it is a lane, and this counts the nodes of each that come before.
struct CapturePoint {
  std::shared_ptr<Capture> capture;
  std::map<std::size_t, std::size_t> nodes;
};

/// Null unless `stream` is capturing.
const CapturePoint* capture_point(const Stream& stream);

/// Adds a node to a capturing stream. At each launch, `queue` puts its work on the stream that it is given.
cudaError_t add_node(Stream& stream, std::function<void(Stream&)> queue);

/// `cudaStreamWaitEvent`, where the stream is capturing or the event was recorded at a `point` of a capture.
cudaError_t wait_in_capture(Stream& stream, const CapturePoint& point);

/// Reports a `call` that `capture` forbids, and invalidates that.
cudaError_t break_capture(Capture& capture, std::string_view call, const char* what);

/// For a call that is unsafe while the calling thread captures: in any mode, or unless the mode is relaxed.
cudaError_t check_outside_capture(std::string_view call, bool allowed_if_relaxed);

/// The graphs and executable graphs that are alive.
std::size_t live_graphs();

}  // namespace doubles
