#include <tessera/tessera.hpp>

using namespace tessera;

template <int Axes, class T = float, class D = Cpu>
using Batch = Tensor<D, T, Contiguous<Axes>, Split<0>>;

struct OtherDevice : Cpu {};

struct Net : nn::Module<Cpu> {
  nn::Linear<Cpu, float> linear;
  nn::Conv2d<Cpu, float> conv;
  nn::BatchNorm<Cpu, float> norm;

  void describe(nn::Members<Cpu>& members) const override {
    members.child("linear", linear);
#if CASE == 1  // expect: A parameter is a tensor, not a module. Name this with members.child.
    members.parameter("conv", conv);
#elif CASE == 2  // expect: A child is a module, not a tensor. Name this with members.parameter or members.buffer.
    members.child("scale", norm.weight);
#endif
  }
};

void misuse(const Net& net, const Batch<2>& rows, [[maybe_unused]] const Batch<2, float, OtherDevice>& elsewhere) {
  optim::Sgd optimizer(net.parameters());
  optimizer.minimize(sum(net.norm(net.linear(rows))));
#if CASE == 3  // expect: The input's dtype is not the layer's. Convert it with cast<T>(x).
  relu(net.linear(cast<double>(rows)));
#elif CASE == 4   // expect: The input is on another device than the layer. Move it with to_device<D>(x).
  const auto y = net.norm(elsewhere);
#elif CASE == 5   // expect: The input has the wrong number of axes for this layer
  const auto y = net.conv(unsqueeze<0>(rows));
#elif CASE == 6   // expect: This takes parameters, not a module. Pass model.parameters().
  optim::AdamW adam(net, {.lr = 0.1});
#elif CASE == 7   // expect: An optimizer needs a scalar loss. Reduce it with sum or mean.
  optimizer.minimize(net.linear(rows));
#elif CASE == 8   // expect: A layer needs to know its ranks. Pass world.placement() before its sizes.
  const nn::Linear<Cpu, float> layer(4, 8);
#elif CASE == 9   // expect: A layer needs to know its ranks. Pass world.placement() before its sizes.
  const nn::Conv2d<Cpu, float> layer(3, 8, 3, {.padding = 1});
#elif CASE == 10  // expect: instance_norm needs [N, C] and a spatial axis.
  instance_norm(rows);
#elif CASE == 11  // expect: grid_sample needs [N, C, H, W] or [N, C, D, H, W].
  grid_sample(rows, rows);
#elif CASE == 12  // expect: mixup takes images [N, C, H, W].
  mixup(rows, argmax<1>(rows), {.classes = 2});
#elif CASE == 13  // expect: An operand has the wrong number of axes for this op.
  adaptive_avg_pool2d(rows, 1);
#elif CASE == 14  // expect: This op needs a floating-point tensor.
  group_norm(cast<std::int64_t>(rows), 2);
#endif
}
