#include <vector>

#include <tessera/data/loader.hpp>
#include <tessera/text/loader.hpp>

using namespace tessera;

template <class Sbp, int Axes = 4>
using Images = Tensor<Cpu, float, Contiguous<Axes>, Sbp>;

void load(const std::vector<data::Sample>& photos, const Placement<1>& all) {
#if CASE == 1  // expect: A loader splits batches by sample only. Ask for Split<0>, and convert it with to_global.
  data::loader<Images<Split<1>>>(photos, all);
#elif CASE == 2  // expect: A batch of images is [N, C, H, W]. Ask for a tensor with 4 axes.
  data::loader<Images<Split<0>, 3>>(photos, all);
#elif CASE == 3  // expect: A batch of texts is [rows, length]. Ask for a tensor of int64_t with 2 axes.
  data::text_loader<Images<Split<0>, 2>>(std::vector<std::vector<int>>(), all);
#else
  data::loader<Images<Split<0>>>(photos, all);
#endif
}
