#include <tessera/tessera.hpp>

using namespace tessera;

int main() {
  launch({.ranks = 2}, [](World& world) {
    const auto x = from_values<Tensor<Cpu, float, Contiguous<1>, Split<0>>>(world.placement(), {3}, {1, 2, 3});
    const float total = item(to_global<Broadcast>(sum(x)));
    require(total == 6, "1 + 2 + 3 gave ", total);
  });
}
