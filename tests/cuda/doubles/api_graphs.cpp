// The runtime's functions for stream capture and graphs. A launch queues each lane on a stream of its own, with only
// the order that was captured, so races within a graph are found like any other.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "driver.hpp"
#include "graphs.hpp"

struct CUgraph_st {
  struct Node {
    std::size_t lane;
    std::map<std::size_t, std::size_t> after;
    std::function<void(doubles::Stream&)> queue;
  };

  int gpu = 0;
  std::size_t lanes = 1;
  std::vector<Node> nodes{};
};

struct CUgraphExec_st {
  CUgraph_st graph;
  std::vector<doubles::Stream*> lanes{};
  doubles::Clock last_launch{};
};

namespace doubles {

struct Capture {
  CUgraph_st graph;
  cudaStreamCaptureMode mode;
  std::vector<const Stream*> lanes;  ///< The first is the origin.
  std::thread::id thread = std::this_thread::get_id();
  bool valid = true;
  bool ended = false;
};

namespace {

struct Graphs {
  std::map<const Stream*, CapturePoint> capturing;
  std::set<cudaGraph_t> recorded;
  std::set<cudaGraphExec_t> executable;
};

Graphs& graphs() {
  static auto* const state = new Graphs;
  return *state;
}

std::size_t lane_of(const Capture& capture, const Stream& stream) {
  return static_cast<std::size_t>(std::ranges::find(capture.lanes, &stream) - capture.lanes.begin());
}

cudaError_t end_capture(Stream& stream, cudaGraph_t* graph) {
  const CapturePoint* point = capture_point(stream);
  if (point == nullptr) return misuse("cudaStreamEndCapture", "the stream is not capturing", cudaErrorIllegalState);
  const std::shared_ptr<Capture> capture = point->capture;
  if (capture->lanes[0] != &stream)
    return misuse("cudaStreamEndCapture", "the capture began on another stream", cudaErrorStreamCaptureUnmatched);
  if (capture->mode != cudaStreamCaptureModeRelaxed && capture->thread != std::this_thread::get_id())
    return misuse("cudaStreamEndCapture", "the capture began on another thread", cudaErrorStreamCaptureWrongThread);
  std::map<std::size_t, std::size_t> seen = point->nodes;
  bool joined = true;
  for (std::size_t lane = 0; lane < capture->lanes.size(); ++lane) {
    joined = joined && graphs().capturing.at(capture->lanes[lane]).nodes[lane] == seen[lane];
    graphs().capturing.erase(capture->lanes[lane]);
  }
  capture->ended = true;
  CUgraph_st made = std::exchange(capture->graph, {});
  if (!capture->valid) return cudaErrorStreamCaptureInvalidated;
  if (!joined) return misuse("cudaStreamEndCapture", "a stream has not rejoined", cudaErrorStreamCaptureUnjoined);
  made.lanes = capture->lanes.size();
  *graph = *graphs().recorded.insert(new CUgraph_st(std::move(made))).first;
  return cudaSuccess;
}

void launch_graph(CUgraphExec_st& executable, Stream& stream) {
  merge(stream.clock, executable.last_launch);
  const Clock start = clock_of(stream);
  std::vector<std::vector<Clock>> ends(executable.lanes.size());  // Of each lane's nodes.
  for (Stream* lane : executable.lanes) merge(lane->clock, start);
  for (const CUgraph_st::Node& node : executable.graph.nodes) {
    Stream& lane = *executable.lanes[node.lane];
    for (const auto& [other, count] : node.after)
      if (other != node.lane && count > 0) merge(lane.clock, ends[other][count - 1]);
    node.queue(lane);
    ends[node.lane].push_back(lane.clock);
  }
  for (const Stream* lane : executable.lanes) merge(stream.clock, lane->clock);
  submit(stream, "cudaGraphLaunch", [] { return true; });
  executable.last_launch = stream.clock;
}

}  // namespace

const CapturePoint* capture_point(const Stream& stream) {
  const auto found = graphs().capturing.find(&stream);
  return found != graphs().capturing.end() ? &found->second : nullptr;
}

cudaError_t add_node(Stream& stream, std::function<void(Stream&)> queue) {
  CapturePoint& point = graphs().capturing.at(&stream);
  if (!point.capture->valid) return cudaErrorStreamCaptureInvalidated;
  const std::size_t lane = lane_of(*point.capture, stream);
  point.capture->graph.nodes.push_back({lane, point.nodes, std::move(queue)});
  ++point.nodes[lane];
  return cudaSuccess;
}

cudaError_t wait_in_capture(Stream& stream, const CapturePoint& point) {
  constexpr std::string_view call = "cudaStreamWaitEvent";
  const CapturePoint* own = capture_point(stream);
  if (!point.capture) return break_capture(*own->capture, call, "a capturing stream waits for uncaptured work");
  if (point.capture->ended) return misuse(call, "the event is of a capture that has ended", cudaErrorInvalidValue);
  if (own != nullptr && own->capture != point.capture) return break_capture(*own->capture, call, "two captures merge");
  if (stream.kind == Stream::Kind::legacy) return break_capture(*point.capture, call, "the default stream is captured");
  if (own == nullptr) point.capture->lanes.push_back(&stream);
  CapturePoint& joined = graphs().capturing[&stream];
  joined.capture = point.capture;
  for (const auto& [lane, count] : point.nodes) joined.nodes[lane] = std::max(joined.nodes[lane], count);
  return cudaSuccess;
}

cudaError_t break_capture(Capture& capture, std::string_view call, const char* what) {
  capture.valid = false;
  return misuse(call, what, cudaErrorStreamCaptureUnsupported);
}

cudaError_t check_outside_capture(std::string_view call, bool allowed_if_relaxed) {
  for (const auto& [stream, point] : graphs().capturing) {
    Capture& capture = *point.capture;
    const bool concerns = capture.thread == std::this_thread::get_id() || capture.mode == cudaStreamCaptureModeGlobal;
    if (concerns && !(allowed_if_relaxed && capture.mode == cudaStreamCaptureModeRelaxed))
      return break_capture(capture, call, "this is not allowed during a capture");
  }
  return cudaSuccess;
}

std::size_t live_graphs() { return graphs().recorded.size() + graphs().executable.size(); }

bool is_capturing(cudaStream_t stream) {
  const std::scoped_lock lock(big_lock());
  return capture_point(stream_of(stream)) != nullptr;
}

cudaError_t enqueue_at_each_launch(cudaStream_t stream, const std::string& name,
                                   std::function<std::function<bool()>()> make_poll) {
  return on_stream(name, stream, [&](Stream& queue) {
    return add_node(queue, [name, make = std::move(make_poll)](Stream& lane) { submit(lane, name, make()); });
  });
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    if (queue.kind == Stream::Kind::legacy)
      return misuse("cudaStreamBeginCapture", "the default stream is captured", cudaErrorStreamCaptureUnsupported);
    if (capture_point(queue) != nullptr)
      return misuse("cudaStreamBeginCapture", "the stream is capturing already", cudaErrorIllegalState);
    graphs().capturing[&queue].capture = std::make_shared<Capture>(Capture{{.gpu = queue.gpu}, mode, {&queue}});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    *status = capture_point(queue) != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  return on_stream(__func__, stream, [&](Stream& queue) { return end_capture(queue, graph); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return api(__func__, [&] {
    if (graphs().recorded.erase(graph) == 0) return misuse("cudaGraphDestroy", "not a live graph");
    delete graph;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return api(__func__, [&] {
    if (!graphs().recorded.contains(graph)) return misuse("cudaGraphInstantiateWithFlags", "not a live graph");
    *executable = *graphs().executable.insert(new CUgraphExec_st{*graph}).first;
    for (std::size_t lane = 0; lane < graph->lanes; ++lane)
      (*executable)->lanes.push_back(&new_stream(graph->gpu, Stream::Kind::non_blocking));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return api(__func__, [&] {
    if (graphs().executable.erase(executable) == 0) return misuse("cudaGraphExecDestroy", "not a live graph");
    for (Stream* lane : executable->lanes) lane->alive = false;
    delete executable;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    if (!graphs().executable.contains(executable)) return misuse("cudaGraphLaunch", "not a live graph");
    if (executable->graph.gpu != queue.gpu) return misuse("cudaGraphLaunch", "the stream is of another GPU");
    if (const CapturePoint* point = capture_point(queue))
      return break_capture(*point->capture, "cudaGraphLaunch", "the stream is capturing");
    ++caller.counts.graphs;
    caller.polled = nullptr;
    launch_graph(*executable, queue);
    return cudaSuccess;
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace doubles
