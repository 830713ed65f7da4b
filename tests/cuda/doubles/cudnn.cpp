// A stand-in for the part of cuDNN's backend API that needs a GPU: handles, engines, plans and their execution. Every
// descriptor is the real library's, which checks tensors, convolutions, operations, graphs and variant packs itself.

#include <cudnn_graph.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <cuda/doubles/cudnn.hpp>
#include <cuda/doubles/cudnn_convolution.hpp>
#include <cuda/doubles/numbers.hpp>
#include <cuda/doubles/runtime.hpp>

namespace doubles {
namespace {

using Name = cudnnBackendAttributeName_t;
using Type = cudnnBackendAttributeType_t;

thread_local int failing_heuristics = 0;

/// Calls the library's own `Function`.
template <auto Function, class... Arguments>
cudnnStatus_t real(const char* name, Arguments... arguments) {
  static const auto function = reinterpret_cast<decltype(Function)>(dlsym(RTLD_NEXT, name));
  return function(arguments...);
}

struct Engine {
  const char* name;
  std::vector<cudnnBackendNumericalNote_t> notes{};
  int bits = 0;  ///< That it keeps of a `float` input.
  std::int64_t workspace = 0;
  int launches = 1;
  bool builds = true;
  bool runs = true;
};

/// What the heuristics offer: first the engines that a caller has to pass over. As in the worst that users report,
/// `double` has only a fallback, and that for contiguous tensors.
std::vector<Engine> engines_for(const CudnnConvolution& convolution, cudnnBackendHeurMode_t mode) {
  const auto all = [&](auto holds) {
    return std::all_of(convolution.tensors.begin(), convolution.tensors.end(), holds);
  };
  const bool contiguous = all([](const CudnnTensor& tensor) { return tensor.is_packed({0, 1, 2, 3, 4}); });
  const bool channels_last = all([](const CudnnTensor& tensor) { return tensor.is_packed({0, 2, 3, 4, 1}); });
  const Dtype dtype = convolution.tensors[0].dtype;
  if (!contiguous && (!channels_last || dtype == Dtype::wide)) return {};
  if (mode == CUDNN_HEUR_MODE_FALLBACK) return {{.name = "fallback"}};
  if (dtype == Dtype::wide) return {};
  std::vector<Engine> engines{
      {.name = "down-converting", .notes = {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS}, .bits = 4},
      {.name = "reduced-precision", .notes = {CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION}, .bits = 4},
      {.name = "fft", .notes = {CUDNN_NUMERICAL_NOTE_FFT}},
      {.name = "winograd", .notes = {CUDNN_NUMERICAL_NOTE_WINOGRAD}},
      {.name = "tiled winograd", .notes = {CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6}},
      {.name = "unbuildable", .builds = false},
      {.name = "unlaunchable", .runs = false}};
  if (all([](const CudnnTensor& tensor) { return tensor.alignment >= 16; }))
    engines.push_back({.name = "tensor-core",
                       .notes = {CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP, CUDNN_NUMERICAL_NOTE_TENSOR_CORE},
                       .bits = 11,
                       .workspace = 4096});
  if (convolution.written != 2)
    engines.push_back({.name = "atomic", .notes = {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC}, .launches = 2});
  engines.push_back({.name = "roomy", .workspace = 3 << 20, .launches = 2});
  engines.push_back({.name = "quick"});
  engines.push_back({.name = "slow", .launches = 3});
  return engines;
}

/// What has been set on a descriptor.
struct Record {
  cudnnBackendDescriptorType_t kind;
  bool finalized = false;
  std::map<Name, std::vector<std::byte>> values{};
  std::map<Name, Type> types{};
  std::map<Name, std::shared_ptr<const Record>> parts{};
  std::shared_ptr<const CudnnConvolution> convolution{};  ///< Of an operation, and of all that is made from it.
  Engine engine{};

  template <class T>
  [[nodiscard]] std::vector<T> all(Name name) const {
    const auto found = values.find(name);
    // NOLINTNEXTLINE(bugprone-sizeof-expression): some attributes are pointers.
    std::vector<T> copy(found != values.end() ? found->second.size() / sizeof(T) : 0);
    if (!copy.empty()) std::memcpy(static_cast<void*>(copy.data()), found->second.data(), found->second.size());
    return copy;
  }
  template <class T>
  [[nodiscard]] T one(Name name) const {
    return values.contains(name) ? all<T>(name).at(0) : T{};
  }
};

/// Descriptors that the library makes for itself have no record.
std::shared_ptr<Record> record_of(void* descriptor, const std::shared_ptr<Record>* replacement = nullptr) {
  static auto& mutex = *new std::mutex;  // Never destroyed: the library may end its descriptors later.
  static auto& records = *new std::map<void*, std::shared_ptr<Record>>;
  const std::scoped_lock lock(mutex);
  if (replacement != nullptr && *replacement) records[descriptor] = *replacement;
  if (replacement != nullptr && !*replacement) records.erase(descriptor);
  const auto found = records.find(descriptor);
  return found != records.end() ? found->second : nullptr;
}

Integers with_depth(Integers values, std::size_t size, std::int64_t depth) {
  if (values.size() < size) values.insert(values.end() - 2, depth);
  return values;
}

CudnnTensor tensor_of(const Record& tensor) {
  const std::map<cudnnDataType_t, Dtype> dtypes{{CUDNN_DATA_HALF, Dtype::half},
                                                {CUDNN_DATA_BFLOAT16, Dtype::bfloat16},
                                                {CUDNN_DATA_FLOAT, Dtype::single},
                                                {CUDNN_DATA_DOUBLE, Dtype::wide}};
  return {dtypes.at(tensor.one<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE)),
          tensor.one<std::int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID),
          tensor.one<std::size_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT),
          with_depth(tensor.all<std::int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS), 5, 1),
          with_depth(tensor.all<std::int64_t>(CUDNN_ATTR_TENSOR_STRIDES), 5, 1)};
}

/// `names` are those of x, w and y; `first` is that of alpha, which beta and the convolution follow.
bool finalize_operation(Record& operation, std::size_t written, const std::array<Name, 3>& names, Name first) {
  const Record& window = *operation.parts.at(static_cast<Name>(first + 2));
  if (!expect(window.one<std::int64_t>(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS) >= 2, "cuDNN: under 2 spatial axes"))
    return false;
  const auto scalar = [&](Name name) {
    return load(operation.types.at(name) == CUDNN_TYPE_DOUBLE ? Dtype::wide : Dtype::single,
                operation.values.at(name).data(), 0);
  };
  const CudnnConvolution made{{tensor_of(*operation.parts.at(names[0])), tensor_of(*operation.parts.at(names[1])),
                               tensor_of(*operation.parts.at(names[2]))},
                              written,
                              with_depth(window.all<std::int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS), 3, 0),
                              with_depth(window.all<std::int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES), 3, 1),
                              with_depth(window.all<std::int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS), 3, 1),
                              window.one<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CONVOLUTION,
                              scalar(first),
                              scalar(static_cast<Name>(first + 1))};
  operation.convolution = std::make_shared<CudnnConvolution>(made);
  const auto& [x, w, y] = made.tensors;
  const bool wide = x.dtype == Dtype::wide;
  return expect(x.dtype == w.dtype && x.dtype == y.dtype, "cuDNN: the dtypes differ") &&
         expect(window.one<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) ==
                        (wide ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT) &&
                    operation.types.at(first) == (wide ? CUDNN_TYPE_DOUBLE : CUDNN_TYPE_FLOAT),
                "cuDNN: sums and scalars are float, or double for double");
}

/// The checks and the state that the real library would need a GPU for.
bool finalize(Record& record) {
  const auto inherit = [&](Name name) {
    if (!expect(record.parts.contains(name), "cuDNN: a descriptor lacks its graph or engine")) return false;
    record.convolution = record.parts.at(name)->convolution;
    record.engine = record.parts.at(name)->engine;
    return true;
  };
  switch (record.kind) {
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
      return finalize_operation(
          record, 0,
          {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
           CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
          CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA);
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
      return finalize_operation(
          record, 1,
          {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
           CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
          CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA);
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
      return finalize_operation(record, 2,
                                {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                                 CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
                                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA);
    case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR:
      ++cudnn_log().graphs;
      return is_current(record.one<cudnnHandle_t>(CUDNN_ATTR_OPERATIONGRAPH_HANDLE)) &&
             inherit(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR: return inherit(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
      return is_current(record.one<cudnnHandle_t>(CUDNN_ATTR_EXECUTION_PLAN_HANDLE)) &&
             inherit(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    default: return true;
  }
}

/// Fills a descriptor that the caller has made.
bool fill(void* descriptor, cudnnBackendDescriptorType_t kind, const Record& from, const Engine& engine) {
  const std::shared_ptr<Record> record = record_of(descriptor);
  if (!expect(record && record->kind == kind && !record->finalized,
              "cuDNN: a result needs a fresh descriptor of its kind"))
    return false;
  *record = {.kind = kind, .finalized = true, .convolution = from.convolution, .engine = engine};
  return true;
}

bool read(const Record& record, Name name, Type type, std::int64_t room, std::int64_t& count, void* out) {
  const auto asks = [&](cudnnBackendDescriptorType_t kind, Name wanted, Type wanted_type) {
    return record.kind == kind && name == wanted && type == wanted_type;
  };
  count = 1;
  if (asks(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR)) {
    const auto engines =
        engines_for(*record.convolution, record.one<cudnnBackendHeurMode_t>(CUDNN_ATTR_ENGINEHEUR_MODE));
    // The real library too counts more than it then gives.
    count = room == 0 ? std::ssize(engines) + 2 : std::min(room, std::ssize(engines));
    for (std::int64_t i = 0; i < std::min(room, count); ++i)
      if (!fill(static_cast<void**>(out)[i], CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, record, engines[i])) return false;
    return true;
  }
  if (asks(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR))
    return room == 0 || fill(*static_cast<void**>(out), CUDNN_BACKEND_ENGINE_DESCRIPTOR, record, record.engine);
  if (asks(CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE)) {
    count = std::ssize(record.engine.notes);
    std::copy_n(record.engine.notes.begin(), std::min(room, count), static_cast<cudnnBackendNumericalNote_t*>(out));
    return true;
  }
  if (!expect(asks(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64),
              "cuDNN: the double has no such attribute of that type"))
    return false;
  if (room > 0) *static_cast<std::int64_t*>(out) = record.engine.workspace;
  return true;
}

cudnnStatus_t execute(cudaStream_t stream, const Record& plan, const Record& pack) {
  const auto ids = pack.all<std::int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto pointers = pack.all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  void* workspace = pack.one<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  std::array<void*, 3> memory{};
  for (std::size_t i = 0; i < memory.size(); ++i) {
    const CudnnTensor& tensor = plan.convolution->tensors[i];
    const auto id = std::find(ids.begin(), ids.end(), tensor.id);
    if (!expect(id != ids.end(), "cudnnBackendExecute: no pointer for a tensor")) return CUDNN_STATUS_BAD_PARAM;
    memory[i] = pointers.at(id - ids.begin());
    if (!expect(is_aligned(memory[i], tensor.alignment) && is_aligned(workspace, 128),
                "cudnnBackendExecute: a pointer is less aligned than its descriptor says"))
      return CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER;
  }
  if (!expect(std::count(memory.begin(), memory.end(), memory[plan.convolution->written]) == 1,
              "cudnnBackendExecute: the result overlaps an input"))
    return CUDNN_STATUS_BAD_PARAM;
  if (!plan.engine.runs) return CUDNN_STATUS_NOT_SUPPORTED;
  ++cudnn_log().executions;
  cudnn_log().last_engine = plan.engine.name;
  for (int i = 1; i < plan.engine.launches; ++i) enqueue(stream, "cudnnBackendExecute", [] {});
  const cudaError_t status =
      enqueue(stream, "cudnnBackendExecute", [=, convolution = plan.convolution, engine = plan.engine] {
        convolution->run(memory, {workspace, static_cast<std::size_t>(engine.workspace), true}, engine.bits);
      });
  return status == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

}  // namespace

CudnnLog& cudnn_log() {
  static thread_local CudnnLog log;
  return log;
}

void fail_cudnn_heuristics(int times) { failing_heuristics = times; }

}  // namespace doubles

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  cudnnContext made;
  if (cudaGetDevice(&made.gpu) != cudaSuccess) return CUDNN_STATUS_NOT_INITIALIZED;
  if (cudaMalloc(&made.memory, 1024) != cudaSuccess) return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
  *handle = new cudnnContext(made);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  cudaFree(handle->memory);
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t* descriptor) {
  const cudnnStatus_t status = doubles::real<cudnnBackendCreateDescriptor>(__func__, kind, descriptor);
  const auto record = std::make_shared<doubles::Record>(doubles::Record{kind});
  if (status == CUDNN_STATUS_SUCCESS) doubles::record_of(*descriptor, &record);
  return status;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  const std::shared_ptr<doubles::Record> none;
  doubles::record_of(descriptor, &none);
  return doubles::real<cudnnBackendDestroyDescriptor>(__func__, descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  const auto record = doubles::record_of(descriptor);
  const bool is_ours = type == CUDNN_TYPE_HANDLE ||
                       (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG && type == CUDNN_TYPE_BACKEND_DESCRIPTOR);
  const cudnnStatus_t status =
      is_ours ? CUDNN_STATUS_SUCCESS
              : doubles::real<cudnnBackendSetAttribute>(__func__, descriptor, name, type, count, values);
  if (status != CUDNN_STATUS_SUCCESS || !record) return status;
  const bool is_short = type == CUDNN_TYPE_FLOAT || type == CUDNN_TYPE_DATA_TYPE ||
                        type == CUDNN_TYPE_CONVOLUTION_MODE || type == CUDNN_TYPE_HEUR_MODE;
  const auto* bytes = static_cast<const std::byte*>(values);
  record->values[name].assign(bytes, bytes + count * (is_short ? 4 : 8));
  record->types[name] = type;
  if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) return status;
  const auto part = record->parts[name] = doubles::record_of(record->one<void*>(name));
  return doubles::expect(part && part->finalized, "cuDNN: a descriptor is used before it is finalized")
             ? status
             : CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  const auto record = doubles::record_of(descriptor);
  const bool is_plan = record && record->kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
  const cudnnStatus_t status =
      is_plan ? CUDNN_STATUS_SUCCESS : doubles::real<cudnnBackendFinalize>(__func__, descriptor);
  if (status != CUDNN_STATUS_SUCCESS || !record) return status;
  if (record->kind == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR && doubles::failing_heuristics > 0) {
    --doubles::failing_heuristics;
    return CUDNN_STATUS_INTERNAL_ERROR;
  }
  if (!doubles::finalize(*record)) return CUDNN_STATUS_BAD_PARAM;
  record->finalized = !is_plan || record->engine.builds;
  return record->finalized ? status : CUDNN_STATUS_NOT_SUPPORTED;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count, void* values) {
  const auto record = doubles::record_of(descriptor);
  if (!doubles::expect(record && record->finalized, "cuDNN: a descriptor is read before it is finalized"))
    return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
  return doubles::read(*record, name, type, room, *count, values) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
  const auto what = doubles::record_of(plan);
  const auto where = doubles::record_of(pack);
  const bool ready = what && what->finalized && what->kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR && where &&
                     where->finalized && where->kind == CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR;
  if (!doubles::is_current(handle) || !doubles::expect(ready, "cudnnBackendExecute: needs a finalized plan and pack"))
    return CUDNN_STATUS_BAD_PARAM;
  return doubles::execute(handle->stream, *what, *where);
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
