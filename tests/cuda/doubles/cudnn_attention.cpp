// A stand-in for cuDNN's fused attention, after the front end's checks and its Attention.md. The library's own source
// for the front end runs on it, through shadow/cudnn_frontend.h.

// NOLINTNEXTLINE(bugprone-suspicious-include)
#include "../../../cmake/tessera-cudnn-attention.cpp"
// Then what this file needs.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>

#include <cuda/doubles/cudnn.hpp>
#include <cuda/doubles/ledger.hpp>
#include <cuda/doubles/numbers.hpp>
#include <cuda/doubles/runtime.hpp>

namespace doubles {
namespace {

using tessera_cudnn_frontend::DataType_t;
using tessera_cudnn_frontend::graph::Graph;

struct HeadsTensor {
  Dtype dtype = Dtype::unknown;
  std::vector<std::int64_t> dim{}, stride{};
  void* data = nullptr;

  [[nodiscard]] std::int64_t at(std::int64_t head, std::int64_t token, std::int64_t feature = 0) const {
    return head / dim[1] * stride[0] + head % dim[1] * stride[1] + token * stride[2] + feature;
  }
  [[nodiscard]] double operator()(std::int64_t head, std::int64_t token, std::int64_t feature = 0) const {
    return load(dtype, data, at(head, token, feature));
  }
  void set(std::int64_t head, const std::vector<double>& values) const {
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      store(dtype, data, at(head, i / dim[3], i % dim[3]), values[i]);
  }

  /// The check covers the gaps between its rows too, but the count does not.
  [[nodiscard]] bool is_usable(bool write) const {
    const std::int64_t extent = at(dim[0] * dim[1] - 1, dim[2] - 1, dim[3]), count = dim[0] * dim[1] * dim[2] * dim[3];
    return touches({{data, bytes_of(dtype, Ledger::active() != nullptr ? count : extent), write}});
  }
};

/// Where cuDNN promises nothing, it gives NaN: for a query that sees no key, and for the gradients of padding.
struct FusedAttention {
  HeadsTensor q, k, v, o, statistics, dy, dq, dk, dv, bias;
  const std::int32_t* query_lengths;
  const std::int32_t* key_lengths;
  bool causal;
  int window;
  double scale;

  [[nodiscard]] std::int64_t heads() const { return q.dim[0] * q.dim[1]; }
  [[nodiscard]] std::int64_t group() const { return q.dim[1] / k.dim[1]; }
  [[nodiscard]] std::int64_t length(std::int64_t head) const {
    return key_lengths != nullptr ? key_lengths[head / q.dim[1]] : k.dim[2];
  }
  [[nodiscard]] std::int64_t first(std::int64_t query) const {
    return window > 0 ? std::max<std::int64_t>(query + 1 - window, 0) : 0;
  }
  [[nodiscard]] std::int64_t seen(std::int64_t head, std::int64_t query) const {
    return causal ? std::min(query + 1, length(head)) : length(head);
  }

  [[nodiscard]] bool masks_are_usable() const {
    if (bias.data != nullptr && !bias.is_usable(false)) return false;
    if (key_lengths == nullptr) return true;
    const auto bytes = static_cast<std::size_t>(4 * q.dim[0]);
    if (!touches({{query_lengths, bytes, false}, {key_lengths, bytes, false}})) return false;
    bool fit = true;
    for (std::int64_t i = 0; i < q.dim[0]; ++i)
      fit = fit && query_lengths[i] == q.dim[2] && key_lengths[i] > 0 && key_lengths[i] <= k.dim[2];
    return expect(fit, "cuDNN's attention: a length is out of range");
  }

  [[nodiscard]] double dot(const HeadsTensor& a, const HeadsTensor& b, std::int64_t head, std::int64_t i,
                           std::int64_t j) const {
    double sum = 0;
    for (std::int64_t d = 0; d < a.dim[3]; ++d) sum += a(head, i, d) * b(head / (q.dim[1] / b.dim[1]), j, d);
    return sum;
  }

  [[nodiscard]] double score(std::int64_t head, std::int64_t i, std::int64_t j) const {
    const double product = scale * dot(q, k, head, i, j);
    if (bias.data == nullptr) return product;
    return product + bias(head / q.dim[1] % bias.dim[0] * bias.dim[1] + head % bias.dim[1], i, j);
  }

  /// Adds a multiple of a token of `from` to row `row`. The factor is rounded, as the tensor cores need.
  static void add(std::vector<double>& to, std::int64_t row, double factor, const HeadsTensor& from, std::int64_t head,
                  std::int64_t token) {
    factor = rounded(factor, from.dtype == Dtype::half ? 11 : 8);
    for (std::int64_t d = 0; d < from.dim[3]; ++d) to[row * from.dim[3] + d] += factor * from(head, token, d);
  }

  void forward(std::int64_t head) const {
    std::vector<double> result(q.dim[2] * q.dim[3]), log_sums(q.dim[2]);
    for (std::int64_t i = 0; i < q.dim[2]; ++i) {
      std::vector<double> scores(k.dim[2], -std::numeric_limits<double>::infinity());
      for (std::int64_t j = first(i); j < seen(head, i); ++j) scores[j] = score(head, i, j);
      const double largest = *std::max_element(scores.begin(), scores.end());
      double sum = 0;
      for (const double each : scores) sum += std::exp(each - largest);
      log_sums[i] = largest + std::log(sum);
      for (std::int64_t j = 0; j < seen(head, i); ++j)
        add(result, i, std::exp(scores[j] - log_sums[i]), v, head / group(), j);
    }
    o.set(head, result);
    statistics.set(head, log_sums);
  }

  /// For a head of the key. It trusts the result and the statistics that it is given.
  void backward(std::int64_t shared) const {
    std::vector<double> dkey(length(shared * group()) * k.dim[3]);
    dkey.resize(k.dim[2] * k.dim[3], std::numeric_limits<double>::quiet_NaN());
    std::vector<double> dvalue = dkey;
    for (std::int64_t head = shared * group(); head < (shared + 1) * group(); ++head) {
      std::vector<double> dquery(q.dim[2] * q.dim[3]);
      for (std::int64_t i = 0; i < q.dim[2]; ++i) {
        const double mean = dot(dy, o, head, i, i);
        for (std::int64_t j = first(i); j < seen(head, i); ++j) {
          const double weight = std::exp(score(head, i, j) - statistics(head, i));
          const double dscore = scale * weight * (dot(dy, v, head, i, j) - mean);
          add(dvalue, j, weight, dy, head, i);
          add(dkey, j, dscore, q, head, i);
          add(dquery, i, dscore, k, shared, j);
        }
      }
      dq.set(head, dquery);
    }
    dk.set(shared, dkey);
    dv.set(shared, dvalue);
  }
};

/// It looks at all of them, so that each is counted.
bool are_usable(std::initializer_list<const HeadsTensor*> read, std::initializer_list<const HeadsTensor*> written) {
  bool usable = true;
  for (const HeadsTensor* tensor : read) usable = tensor->is_usable(false) && usable;
  for (const HeadsTensor* tensor : written) usable = tensor->is_usable(true) && usable;
  return usable;
}

bool is_backward(const Graph& graph) { return graph.tensors.size() > 5; }

bool has_fitting_masks(const Graph& graph) {
  const auto& query = graph.tensors[0]->dim;
  const auto& options = graph.options;
  bool fit = options.window == 0 || (options.window > 0 && options.causal);
  for (const Graph::Tensor& lengths : {options.query_lengths, options.key_lengths})
    fit = fit && options.padded == (lengths != nullptr) &&
          (!lengths ||
           (lengths->data_type == DataType_t::INT32 && lengths->dim == std::vector<std::int64_t>{query[0], 1, 1, 1}));
  if (options.bias) {
    const auto& dim = options.bias->dim;
    fit = fit && (dim[0] == 1 || dim[0] == query[0]) && (dim[1] == 1 || dim[1] == query[1]) && dim[2] == query[2] &&
          dim[3] == graph.tensors[1]->dim[2] && options.bias->stride[2] % 8 == 0;
  }
  return expect(fit, "cuDNN's attention: the window, the lengths or the bias do not fit");
}

/// Mistakes of the caller, as opposed to cases that cuDNN refuses.
bool is_well_formed(const Graph& graph) {
  std::set<std::int64_t> ids;
  const auto& query = graph.tensors[0]->dim;
  for (std::size_t i = 0; i < graph.tensors.size(); ++i) {
    const auto& [id, dim, stride, dtype, output] = *graph.tensors[i];
    if (!expect(id != 0 && ids.insert(id).second && dim.size() == 4 && stride.size() == 4 && stride[3] == 1 &&
                    *std::min_element(dim.begin(), dim.end()) > 0 && output == (i >= (is_backward(graph) ? 6 : 3)),
                "cuDNN's attention: a tensor needs an id of its own, 4 sizes, a last stride of 1, and to be an output"))
      return false;
    const bool per_key = i == 1 || i == 2 || i >= 7;
    const auto& like = per_key ? graph.tensors[1]->dim : query;
    const std::vector wanted{query[0], like[1], like[2], i == 4 ? 1 : query[3]};
    if (!expect(dim == wanted && query[1] % dim[1] == 0 && dtype == (i == 4 ? DataType_t::FLOAT : DataType_t::NOT_SET),
                "cuDNN's attention: a tensor has the wrong sizes or dtype"))
      return false;
  }
  return has_fitting_masks(graph) &&
         expect(graph.intermediate == DataType_t::FLOAT && graph.compute == DataType_t::FLOAT,
                "cuDNN's attention: sums are float") &&
         expect(!is_backward(graph) || graph.tensors[3]->stride == graph.tensors[5]->stride,
                "cuDNN's attention: the result and its gradient lie differently");
}

}  // namespace
}  // namespace doubles

namespace tessera_cudnn_frontend::graph {

error_t Graph::build(cudnnHandle_t handle, const std::vector<HeurMode_t>& /*modes*/) {
  if (!doubles::is_current(handle) || !doubles::is_well_formed(*this)) return {"invalid"};
  ++doubles::cudnn_log().graphs;
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, handle->gpu);
  const bool backward = doubles::is_backward(*this);
  const std::int64_t depth = tensors[0]->dim[3];
  if (properties.major < 8 || (io != DataType_t::HALF && io != DataType_t::BFLOAT16)) return {"no kernel"};
  if (depth % 8 != 0 || depth > (backward && properties.major != 9 ? 128 : 256)) return {"unsupported depth"};
  if (backward && tensors[0]->dim[2] == 1 && tensors[1]->dim[2] == 1) return {"s_q = s_kv = 1 is not supported."};
  gpu = handle->gpu;
  return {};
}

/// Backward sums the query's gradient in `float`, and keeps a number for each query.
error_t Graph::get_workspace_size(std::int64_t& bytes) const {
  const auto& dim = tensors[0]->dim;
  bytes = doubles::is_backward(*this) ? dim[0] * dim[1] * dim[2] * (dim[3] + 1) * 4 : 0;
  return {doubles::expect(gpu >= 0, "cuDNN's attention: the graph is not built") ? "" : "not built"};
}

error_t Graph::execute(cudnnHandle_t handle, std::unordered_map<std::int64_t, void*>& memory, void* workspace) const {
  using namespace doubles;
  std::int64_t room = 0;
  if (!get_workspace_size(room).is_good() || !is_current(handle) ||
      !expect(handle->gpu == gpu, "cuDNN's attention: the graph is built for another device"))
    return {"invalid"};
  std::array<HeadsTensor, 9> all;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Dtype narrow = io == DataType_t::HALF ? Dtype::half : Dtype::bfloat16;
    all[i] = {i == 4 ? Dtype::single : narrow, tensors[i]->dim, tensors[i]->stride, memory[tensors[i]->uid]};
    const std::int64_t strides = i == 4 ? 0 : all[i].stride[0] | all[i].stride[1] | all[i].stride[2];
    if (!expect(all[i].data != nullptr && is_aligned(all[i].data, 16) && strides % 8 == 0 && is_aligned(workspace, 16),
                "cuDNN's attention: a pointer is missing, or a row is not aligned to 16 bytes"))
      return {"invalid"};
  }
  ++cudnn_log().executions;
  cudnn_log().last_engine = is_backward(*this) && !options.deterministic ? "atomic attention" : "attention";
  const auto address = [&](const Tensor& tensor) { return tensor ? memory.at(tensor->uid) : nullptr; };
  HeadsTensor bias;
  if (options.bias) bias = {all[0].dtype, options.bias->dim, options.bias->stride, address(options.bias)};
  const auto lengths = [&](const Tensor& tensor) { return static_cast<const std::int32_t*>(address(tensor)); };
  const FusedAttention call{all[0],
                            all[1],
                            all[2],
                            all[3],
                            all[4],
                            all[5],
                            all[6],
                            all[7],
                            all[8],
                            bias,
                            lengths(options.query_lengths),
                            lengths(options.key_lengths),
                            options.causal,
                            options.window,
                            options.scale};
  const auto launch = [&](std::function<void()> work) {
    return enqueue(handle->stream, "cuDNN's attention", std::move(work)) == cudaSuccess;
  };
  const Touch read{workspace, static_cast<std::size_t>(room)}, written{workspace, read.bytes, true};
  const auto forward = [call] {
    if (!are_usable({&call.q, &call.k, &call.v}, {&call.o, &call.statistics}) || !call.masks_are_usable()) return;
    for (std::int64_t head = 0; head < call.heads(); ++head) call.forward(head);
  };
  // Backward is three kernels: one clears the sums and finds each query's mean, and the last rounds the sums.
  const auto prepare = [=] { are_usable({&call.o, &call.dy}, {}), touches({written}); };
  const auto backward = [=] {
    const bool has_room = touches({read, written});
    if (!are_usable({&call.q, &call.k, &call.v, &call.dy, &call.statistics}, {&call.dk, &call.dv}) || !has_room) return;
    if (!are_usable({&call.o}, {&call.dq}) || !call.masks_are_usable()) return;
    for (std::int64_t head = 0; head < call.heads() / call.group(); ++head) call.backward(head);
  };
  const auto round = [=] { are_usable({}, {&call.dq}), touches({read}); };
  const bool started = is_backward(*this) ? launch(prepare) && launch(backward) && launch(round) : launch(forward);
  return {started ? "" : "CUDNN_STATUS_EXECUTION_FAILED"};
}

}  // namespace tessera_cudnn_frontend::graph
