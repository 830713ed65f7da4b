#include <tessera/device/cpu/cpu.hpp>
#include <tessera/ops/roi_align.hpp>
#include <tessera/tensor/local.hpp>
#include <tessera/tensor/to_global.hpp>

using namespace tessera;

template <class Sbp>
using Features = Tensor<Cpu, float, ChannelsLast<4>, Sbp>;
template <class Sbp, class T = float>
using Boxes = Tensor<Cpu, T, Contiguous<2>, Sbp>;

void both_remedies(const Features<Split<0>>& features, const Boxes<Split<0>>& boxes) {
  roi_align(to_global<Broadcast>(features), boxes);
  roi_align(to_local(features), to_local(boxes));
}

#if CASE == 1  // expect: to_global<Broadcast>(features) for global ones, or to_local on features and boxes
void split_by_batch(const Features<Split<0>>& features, const Boxes<Split<0>>& boxes) { roi_align(features, boxes); }
#endif

#if CASE == 2  // expect: With features split by batch, a box's image index could be global or the rank's own.
void on_a_mesh(const Features<Nd<Broadcast, Split<0>>>& features, const Boxes<Nd<Broadcast, Broadcast>>& boxes) {
  roi_align(features, boxes);
}
#endif

#if CASE == 3  // expect: roi_align needs floating-point boxes. Use cast<float>(boxes) first.
void integer_boxes(const Features<Local>& features, const Boxes<Local, int>& boxes) { roi_align(features, boxes); }
#endif
