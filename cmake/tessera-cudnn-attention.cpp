// cuDNN's fused attention. Linked into every program that uses tessera::cuda, where NVIDIA's front end is installed.

// A program may have another release of the front end, or of its JSON library, with the same symbols.
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#define cudnn_frontend tessera_cudnn_frontend  // NOLINT(readability-identifier-naming)
#include <cudnn_frontend.h>
#undef cudnn_frontend

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include <tessera/device/cuda/vendor/attention_hook.hpp>

namespace tessera::detail {
namespace {

namespace front = tessera_cudnn_frontend;

class FrontEndAttention final : public CudnnAttentionPlan {
 public:
  explicit FrontEndAttention(const CudnnAttentionProblem& problem) : problem_(problem) {
    graph_->set_io_data_type(problem.bfloat16 ? front::DataType_t::BFLOAT16 : front::DataType_t::HALF)
        .set_intermediate_data_type(front::DataType_t::FLOAT)
        .set_compute_data_type(front::DataType_t::FLOAT);
    const Tensor q = input(query), k = input(key), v = input(value);
    if (problem.backward) {
      auto options = front::graph::SDPA_backward_attributes();
      set_masks(options);
      options.set_deterministic_algorithm(problem.deterministic);
      const auto [dq, dk, dv] = graph_->sdpa_backward(q, k, v, input(y), input(dy), input(log_sums), options);
      describe(*dq, dquery).set_output(true);
      describe(*dk, dkey).set_output(true);
      describe(*dv, dvalue).set_output(true);
    } else {
      auto options = front::graph::SDPA_attributes();
      set_masks(options);
      options.set_generate_stats(true);
      const auto [result, statistics] = graph_->sdpa(q, k, v, options);
      describe(*result, y).set_output(true);
      describe(*statistics, log_sums).set_output(true);
    }
  }

  [[nodiscard]] bool build(cudnnHandle_t handle) {
    return graph_->build(handle, {front::HeurMode_t::A}).is_good() && graph_->get_workspace_size(workspace_).is_good();
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return static_cast<std::size_t>(workspace_); }

  const char* run(cudnnHandle_t handle, const CudnnAttentionMemory& at, void* workspace) override {
    std::unordered_map<std::int64_t, void*> memory;
    std::int64_t id = query;
    for (const void* array : at.all()) {
      if (array != nullptr) memory[id] = const_cast<void*>(array);
      ++id;
    }
    auto status = graph_->execute(handle, memory, workspace);
    if (status.is_good()) return nullptr;
    failure_ = status.get_message();
    return failure_.c_str();
  }

 private:
  using Attributes = front::graph::Tensor_attributes;
  using Tensor = std::shared_ptr<Attributes>;

  /// In the order of `CudnnAttentionMemory`.
  enum Id : std::uint8_t {
    query = 1,
    key,
    value,
    y,
    log_sums,
    dy,
    dquery,
    dkey,
    dvalue,
    bias,
    query_lengths,
    key_lengths
  };

  template <class Options>
  void set_masks(Options& options) {
    options.set_causal_mask(problem_.causal).set_attn_scale(problem_.scale);
    if (problem_.window > 0) options.set_diagonal_band_left_bound(problem_.window);
    if (problem_.bias[0] > 0) options.set_bias(input(bias));
    if (problem_.has_lengths)
      options.set_padding_mask(true).set_seq_len_q(input(query_lengths)).set_seq_len_kv(input(key_lengths));
  }

  Attributes& describe(Attributes& tensor, Id id) const {
    const auto list = [](const CudnnAttentionProblem::Sizes& sizes) { return std::vector(sizes.begin(), sizes.end()); };
    const auto [batch, heads, queries, depth] = problem_.queries;
    tensor.set_uid(id);
    switch (id) {
      case log_sums:
        tensor.set_data_type(front::DataType_t::FLOAT);
        return tensor.set_dim({batch, heads, queries, 1}).set_stride({heads * queries, queries, 1, 1});
      case bias: {
        const auto& sizes = problem_.bias;
        return tensor.set_dim(list(sizes)).set_stride({sizes[1] * queries * sizes[3], queries * sizes[3], sizes[3], 1});
      }
      case query_lengths:
      case key_lengths:
        tensor.set_data_type(front::DataType_t::INT32);
        return tensor.set_dim({batch, 1, 1, 1}).set_stride({1, 1, 1, 1});
      case query:
      case dquery: return tensor.set_dim(list(problem_.queries)).set_stride(list(problem_.query_strides));
      case y:
      case dy: return tensor.set_dim(list(problem_.queries)).set_stride(list(problem_.result_strides));
      default: return tensor.set_dim(list(problem_.keys)).set_stride(list(problem_.key_strides));
    }
  }

  Tensor input(Id id) {
    Attributes tensor;
    return graph_->tensor(describe(tensor, id));
  }

  CudnnAttentionProblem problem_;
  std::shared_ptr<front::graph::Graph> graph_ = std::make_shared<front::graph::Graph>();
  std::int64_t workspace_ = 0;
  std::string failure_;
};

CudnnAttentionPlan* plan_attention(cudnnHandle_t handle, const CudnnAttentionProblem& problem) {
  try {
    auto plan = std::make_unique<FrontEndAttention>(problem);
    return plan->build(handle) ? plan.release() : nullptr;
  } catch (const std::exception&) {  // Parts of the front end refuse in this way.
    return nullptr;
  }
}

/// It runs before the program's own globals are made.
[[gnu::constructor(101)]] void enable_cudnn_attention() { cudnn_attention_hook = &plan_attention; }

}  // namespace
}  // namespace tessera::detail
