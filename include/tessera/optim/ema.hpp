#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include <tessera/array/jobs.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/streaming.hpp>
#include <tessera/nn/deep_copy.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/optim/whole_update.hpp>
#include <tessera/tensor/creation.hpp>

namespace tessera {
namespace optim {

/// For `Ema`.
struct EmaOptions {
  double decay = 0.9999;  ///< What an update keeps of the average.
  /// Keep at most 1 - n^(-2/3) in update n, as timm's `use_warmup` does, so that the first weights fade quickly.
  bool warmup = false;
};

}  // namespace optim

namespace detail {

/// Counts on the device, so that a captured step goes on warming up.
struct BeginAveraging {
  optim::EmaOptions options;
  std::int64_t* updates;
  double* intake;

  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    const double early = options.warmup ? std::pow(static_cast<double>(*updates + 1), -2.0 / 3) : 0;
    *intake = early > 1 - options.decay ? early : 1 - options.decay;
    *updates += 1;
  }
};

template <class D, class T>
struct AverageElements {
  MasteredValues<T> means;
  const T* values;
  KernelValue<D, double> intake;

  /// A value that has not changed stays as it is, even an infinite one.
  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    const Wide<T> before = means[i], now = widen(values[i]);
    using Bits = std::conditional_t<sizeof(Wide<T>) == 8, std::int64_t, std::int32_t>;  // g++ would branch on a `?:`.
    const auto gap = std::bit_cast<Wide<T>>(std::bit_cast<Bits>(now - before) & -static_cast<Bits>(now != before));
    const Wide<T> mean = before + static_cast<Wide<T>>(intake.get()) * gap;
    if constexpr (Narrow<T>) means.masters[i] = mean;
    means.values[i] = convert<T>(mean);
  }
};

}  // namespace detail

namespace optim {

/// An exponential moving average of a model's parameters and buffers; integer ones are copied. It lies as the model
/// does and sends nothing. A 16-bit average is kept in `float` too, since its steps are too small for its own dtype.
/// It is a module, so a checkpoint takes it as one.
template <class Model, DevicePolicy D = decltype(detail::device_of_module(std::declval<const Model&>()))>
class Ema : public nn::Module<D> {
 public:
  /// The average starts as a copy of the tensors that `model` has now, and follows those. Every rank makes one.
  explicit Ema(const Model& model, const EmaOptions& options = {})
      : options_(options), module_(nn::deep_copy(model)), updates_(counter()) {
    require(options.decay >= 0 && options.decay <= 1, "Ema: the decay is ", options.decay, ". Give 0 to 1");
    module_.freeze();
    module_.eval();
    const auto sources = model.tensors();
    Parameters<D> seen;
    std::size_t i = 0;
    for (const NamedTensor<D>& mean : module_.tensors()) {
      const NamedTensor<D>& source = sources[i++];
      if (seen.contains(mean)) continue;
      seen.add(mean);
      const detail::Layout& layout = variable_of(mean)->array->layout;
      const detail::Elements* wide = layout.elements->wide;
      pairs_.push_back({source, mean, wide ? detail::make_variable(detail::zero_array(layout.with(*wide))) : nullptr});
    }
  }

  /// The averaged model, frozen and in evaluation mode.
  [[nodiscard]] const Model& module() const { return module_; }

  /// Moves the average towards the model. Call it on every rank, after each step of the optimizer.
  void update() {
    const detail::Scratch<D, double> intake(1);
    const detail::Array& updates = detail::array_of(updates_);
    updates.mark_written();
    D::for_each(1, detail::BeginAveraging{options_, static_cast<std::int64_t*>(updates.data()), intake.data()});
    detail::List<const detail::Array*> means;
    for (const Pair& pair : pairs_) {
      const detail::Array& mean = *variable_of(pair.mean)->array;
      for (const NamedTensor<D>* each : {&pair.source, &pair.mean}) variable_of(*each)->note_read("Ema::update");
      mean.mark_written();
      if (pair.master) pair.master->array->mark_written();
      if (!detail::is_floating(mean.elements().dtype)) detail::copy_shard(mean, *variable_of(pair.source)->array);
      means.push_back(&mean);
    }
    detail::run_by_dtype<detail::Streaming<D>>(means, [&]<class T>(T, std::size_t i) {
      const Pair& pair = pairs_[i];
      auto* masters = static_cast<Wide<T>*>(pair.master ? pair.master->array->data() : nullptr);
      return detail::Job<detail::AverageElements<D, T>>{means[i]->count(),
                                                        {{static_cast<T*>(means[i]->data()), masters},
                                                         static_cast<const T*>(variable_of(pair.source)->array->data()),
                                                         detail::KernelValue<D, double>(intake.data())}};
    });
  }

  /// The model's tensors are under "module".
  void describe(nn::Members<D>& members) const override {
    members.child("module", module_);
    members.buffer("updates", updates_);
    for (const Pair& pair : pairs_)  // A handle's type does not matter to `members`.
      if (pair.master) members.buffer("master." + pair.mean.name(), Count(pair.master));
  }

 private:
  using Count = Tensor<D, std::int64_t, Contiguous<0>, Broadcast>;

  struct Pair {
    NamedTensor<D> source;
    NamedTensor<D> mean;
    detail::VariablePtr master;
  };

  static Count counter() {
    const detail::Communicator* communicator = detail::current<detail::Communicator>();
    require(communicator != nullptr, "Ema: an average belongs to the ranks of a launch. Make it inside launch()");
    return zeros<Count>(Placement<1>(communicator->world()), {});
  }

  EmaOptions options_;
  Model module_;
  Count updates_;
  detail::List<Pair> pairs_;
};

}  // namespace optim
}  // namespace tessera
