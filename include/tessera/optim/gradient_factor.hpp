#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include <tessera/autograd/undo_log.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/optim/clip.hpp>
#include <tessera/optim/state.hpp>
#include <tessera/optim/update.hpp>
#include <tessera/parallel/agreement.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera {
namespace optim {

/// As PyTorch's GradScaler, but the first scale is the largest power of two that a `Half` loss can take.
struct LossScalingOptions {
  double init_scale = 32768;    ///< The first step's factor on the loss.
  double growth_factor = 2;     ///< On the scale, after `growth_interval` good steps.
  double backoff_factor = 0.5;  ///< On the scale, after an overflow.
  /// The scale grows after this many steps in a row without an overflow.
  std::int64_t growth_interval = 2000;
};

}  // namespace optim

namespace detail {

/// The places of the numbers that `GradientFactor` keeps on the device.
struct StepNumber {
  enum : std::size_t { scale, streak, skipped, norm, factor, count };
};

/// Turns the norm of the scaled gradients into the step's factor, and moves the scale.
struct DecideFactor {
  double* numbers;
  const double* scaled_norm;
  double max_norm;
  optim::LossScalingOptions scaling;  ///< With an interval of 0, there is none.

  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    double& scale = numbers[StepNumber::scale];
    double& streak = numbers[StepNumber::streak];
    const double norm = numbers[StepNumber::norm] = *scaled_norm / scale;
    numbers[StepNumber::factor] = ClippingFactor{max_norm}(norm) / scale;
    if (scaling.growth_interval == 0) return;
    if (!std::isfinite(norm)) {
      numbers[StepNumber::factor] = skip_step;
      numbers[StepNumber::skipped] += 1;
      streak = 0;
      scale = std::fmax(scale * scaling.backoff_factor, 0x1p-14);
    } else if (++streak >= static_cast<double>(scaling.growth_interval)) {
      streak = 0;
      scale *= scaling.growth_factor;
    }
  }
};

template <class D, class T>
struct WriteSeed {
  T* seed;
  KernelFactor<D> scale;
  KernelFactor<D> weight;
  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    *seed = convert<T>(static_cast<Wide<T>>(scale.get() * weight.get()));
  }
};

/// After a step, brings back what its forward passes overwrote if it was skipped, and otherwise keeps that for the
/// next.
struct UndoIfSkipped {
  unsigned char* now;
  unsigned char* before;
  const double* factor;
  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    if (*factor < 0) {
      now[i] = before[i];
    } else {
      before[i] = now[i];
    }
  }
};

/// Clipping and loss scaling. Both come down to one factor, which the update applies in `float` as it reads the
/// gradients. It follows from their global norm, so all ranks skip a step together, and it never visits the host.
template <class D>
class GradientFactor {
 public:
  void set_max_norm(double max_norm) {
    require(max_norm >= 0, "set_max_grad_norm: the norm is ", max_norm, ". Give 0 or more");
    stay_eager("calls set_max_grad_norm");
    max_norm_ = max_norm;
    decide_ = &GradientFactor::decide_by_norm;
  }

  void set_scaling(const optim::LossScalingOptions& options) {
    require(options.init_scale > 0 && std::isfinite(options.init_scale) && options.growth_interval >= 1,
            "set_loss_scaling: init_scale is ", options.init_scale, " and growth_interval ", options.growth_interval,
            ". Give finite values above 0");
    require(options.growth_factor >= 1 && options.backoff_factor > 0 && options.backoff_factor <= 1,
            "set_loss_scaling: the factors are ", options.growth_factor, " and ", options.backoff_factor,
            ". Give 1 or more for growth, and above 0 up to 1 for backoff");
    stay_eager("calls set_loss_scaling");
    scaling_ = options;
    undo_ = UndoLog::share();
    decide_ = &GradientFactor::decide_by_norm;
    on_host()[StepNumber::scale] = options.init_scale;
  }

  [[nodiscard]] bool scales() const { return scaling_.has_value(); }
  [[nodiscard]] bool is_needed() const { return decide_ != nullptr; }

  /// All that its kernels take by value.
  [[nodiscard]] List<double> settings() const {
    const optim::LossScalingOptions scaling = scaling_.value_or(optim::LossScalingOptions{0, 0, 0, 0});
    return {is_needed() ? max_norm_ : -1, scaling.growth_factor, scaling.backoff_factor,
            static_cast<double>(scaling.growth_interval)};
  }

  /// Waits for the device. `call` is the user's.
  [[nodiscard]] double read(std::string_view call, std::size_t number) const {
    refuse_in_captured_step(call);
    return device_ ? download_shard<D, double>(*device_)[number] : host_[number];
  }

  /// What the backward of a scalar loss of dtype `T` starts from, times `weight` as a `KernelFactor`.
  template <class T>
  ArrayPtr seed(const Layout& loss, const double* weight) {
    ArrayPtr seed = make_array(loss.gradient());
    if (takes_values(*seed)) {
      const KernelFactor<D> scale(scales() ? on_device() + StepNumber::scale : nullptr);
      D::for_each(seed->count(), WriteSeed<D, T>{static_cast<T*>(seed->data()), scale, KernelFactor<D>(weight)});
    }
    return seed;
  }

  /// The factor on the gradients of `trainable`, as a `KernelFactor`. See `norm_of_reduced`.
  const double* decide(const List<const Variable*>& trainable, bool scattered) {
    return is_needed() ? (this->*decide_)(trainable, scattered) : nullptr;
  }

  void add_options(StepAgreement<>& agreement) const {
    const optim::LossScalingOptions scaling = scaling_.value_or(optim::LossScalingOptions{0, 0, 0, 0});
    agreement.add_option("the largest norm", max_norm_);
    agreement.add_option("init_scale", scaling.init_scale);
    agreement.add_option("growth_factor", scaling.growth_factor);
    agreement.add_option("backoff_factor", scaling.backoff_factor);
    agreement.add_option("growth_interval", static_cast<double>(scaling.growth_interval));
  }

  void list_state(List<StateNumber>& numbers) {
    if (!scales()) return;
    numbers.push_back({"loss_scaling.scale", &on_host()[StepNumber::scale]});
    numbers.push_back({"loss_scaling.streak", &on_host()[StepNumber::streak]});
    numbers.push_back({"loss_scaling.skipped", &on_host()[StepNumber::skipped]});
  }

 private:
  using Numbers = std::array<double, StepNumber::count>;

  const double* decide_by_norm(const List<const Variable*>& trainable, bool scattered) {
    const DeviceDouble<D> scaled_norm = norm_of_reduced<D>(trainable, scattered);
    D::for_each(1, DecideFactor{on_device(), scaled_norm.data(), max_norm_,
                                scaling_.value_or(optim::LossScalingOptions{.growth_interval = 0})});
    const double* factor = on_device() + StepNumber::factor;
    if (undo_) undo_if_skipped(factor);
    return factor;
  }

  void undo_if_skipped(const double* factor) const {
    List<Job<UndoIfSkipped>> jobs;
    for (const UndoLog::Entry& entry : undo_->close()) {
      const Array& now = *entry.array;
      if (now.elements().device != D::name) continue;
      jobs.push_back(
          {static_cast<std::int64_t>(now.elements().bytes(now.count())),
           {static_cast<unsigned char*>(now.data()), static_cast<unsigned char*>(entry.before->data()), factor}});
    }
    D::for_each_of(jobs);
  }

  double* on_device() {
    if (!device_) {
      ArrayPtr copy = make_array(layout_of<D, double, Contiguous<1>>({{StepNumber::count}, nullptr, Local::value}));
      copy->elements().upload(copy->shape(), {copy->data(), {1}}, {host_.data(), {1}});
      device_ = std::move(copy);
    }
    return static_cast<double*>(device_->data());
  }

  Numbers& on_host() {
    if (device_) std::copy_n(download_shard<D, double>(*device_).begin(), host_.size(), host_.begin());
    device_ = nullptr;
    return host_;
  }

  // Through a pointer, so that a program which neither clips nor scales compiles no norm.
  const double* (GradientFactor::*decide_)(const List<const Variable*>&, bool) = nullptr;
  double max_norm_ = std::numeric_limits<double>::infinity();
  std::optional<optim::LossScalingOptions> scaling_;
  std::shared_ptr<UndoLog> undo_;
  Numbers host_{1};  // Current only while there is no copy on the device.
  ArrayPtr device_;
};

}  // namespace detail
}  // namespace tessera
