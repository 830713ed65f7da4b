#pragma once

// Stands in for the part of NVIDIA's cuDNN front end that builds fused attention. It records the graph, and
// cudnn_attention.cpp checks and runs it.

#include <cudnn_graph.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): the front end's names.
namespace cudnn_frontend {

enum class DataType_t : std::uint8_t { NOT_SET, FLOAT, HALF, BFLOAT16, INT32 };
enum class HeurMode_t : std::uint8_t { A };

struct [[nodiscard]] error_t {
  std::string message;

  [[nodiscard]] bool is_good() const { return message.empty(); }
  [[nodiscard]] std::string get_message() const { return message; }
};

namespace graph {

template <class Self, class T>
Self& with(Self* self, T& member, const T& value) {
  member = value;
  return *self;
}

struct Tensor_attributes {
  std::int64_t uid = 0;
  std::vector<std::int64_t> dim, stride;
  DataType_t data_type = DataType_t::NOT_SET;
  bool output = false;

  auto& set_uid(std::int64_t value) { return with(this, uid, value); }
  auto& set_dim(const std::vector<std::int64_t>& value) { return with(this, dim, value); }
  auto& set_stride(const std::vector<std::int64_t>& value) { return with(this, stride, value); }
  auto& set_data_type(DataType_t value) { return with(this, data_type, value); }
  auto& set_output(bool value) { return with(this, output, value); }
};

struct Options {
  bool causal = false;
  float scale = 1;
  bool statistics = false;
  bool deterministic = false;
  int window = 0;
  bool padded = false;
  std::shared_ptr<Tensor_attributes> bias, query_lengths, key_lengths;

  auto& set_diagonal_band_left_bound(int value) { return with(this, window, value); }
  auto& set_padding_mask(bool value) { return with(this, padded, value); }
  auto& set_bias(const std::shared_ptr<Tensor_attributes>& value) { return with(this, bias, value); }
  auto& set_seq_len_q(const std::shared_ptr<Tensor_attributes>& value) { return with(this, query_lengths, value); }
  auto& set_seq_len_kv(const std::shared_ptr<Tensor_attributes>& value) { return with(this, key_lengths, value); }
  auto& set_causal_mask(bool value) { return with(this, causal, value); }
  auto& set_attn_scale(float value) { return with(this, scale, value); }
};

struct SDPA_attributes : Options {
  auto& set_generate_stats(bool value) { return with(this, statistics, value); }
};

struct SDPA_backward_attributes : Options {
  auto& set_deterministic_algorithm(bool value) { return with(this, deterministic, value); }
};

struct Graph {
  using Tensor = std::shared_ptr<Tensor_attributes>;

  DataType_t io = DataType_t::NOT_SET, intermediate = io, compute = io;
  std::vector<Tensor> tensors;  ///< Query, key, value, result and statistics; in backward, then the four gradients.
  Options options;
  int gpu = -1;  ///< That it is built for.

  auto& set_io_data_type(DataType_t value) { return with(this, io, value); }
  auto& set_intermediate_data_type(DataType_t value) { return with(this, intermediate, value); }
  auto& set_compute_data_type(DataType_t value) { return with(this, compute, value); }

  static Tensor tensor(const Tensor_attributes& attributes = {}) {
    return std::make_shared<Tensor_attributes>(attributes);
  }

  std::array<Tensor, 2> sdpa(const Tensor& q, const Tensor& k, const Tensor& v, const SDPA_attributes& given) {
    options = given;
    tensors = {q, k, v, tensor(), tensor()};
    return {tensors[3], given.statistics ? tensors[4] : nullptr};
  }

  std::array<Tensor, 3> sdpa_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& o,
                                      const Tensor& dO, const Tensor& stats, const SDPA_backward_attributes& given) {
    options = given;
    tensors = {q, k, v, o, stats, dO, tensor(), tensor(), tensor()};
    return {tensors[6], tensors[7], tensors[8]};
  }

  error_t build(cudnnHandle_t handle, const std::vector<HeurMode_t>& modes);
  error_t get_workspace_size(std::int64_t& bytes) const;
  error_t execute(cudnnHandle_t handle, std::unordered_map<std::int64_t, void*>& memory, void* workspace) const;
};

}  // namespace graph
}  // namespace cudnn_frontend
// NOLINTEND(readability-identifier-naming)
