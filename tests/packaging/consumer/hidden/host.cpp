// Opens the library that its argument names, as Python opens an extension, and runs that library's op.
#include <dlfcn.h>

#include <tessera/comm/launch.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/tensor/backward.hpp>
#include <tessera/tensor/local.hpp>
#include <tessera/tensor/read.hpp>

using namespace tessera;
using Row = Tensor<Cpu, float, Contiguous<1>, Split<0>>;

int main(int /*argc*/, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  require(library != nullptr, "cannot open ", argv[1]);
  const auto triple = reinterpret_cast<void (*)(Row&)>(dlsym(library, "triple"));
  launch({.ranks = 2}, [&](World& world) {
    Row leaf = ones<Row>(world.placement(), {2});
    leaf.set_requires_grad(true);
    Row tripled = leaf;
    triple(tripled);
    backward(leaf * 2 + tripled, detach(leaf));
    require(to_vector(to_local(leaf.grad()))[0] == 5, "the gradient of 2 x + 3 x is not 5");
    const NoGrad no_grad;
    triple(tripled);
    require(!tripled.requires_grad(), "the library ignores NoGrad");
  });
}
