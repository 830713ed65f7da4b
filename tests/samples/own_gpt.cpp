// A user's copy of models/gpt.hpp, in a namespace of their own, compiles and learns.
#include <string>

#include <tessera/tessera.hpp>

#include "check.hpp"
#include "copied_gpt.hpp"  // The build writes it.

using namespace tessera;

// Names of the op kit stay free for programs that say `using namespace tessera`.
struct Identity {};
constexpr int text = 0;
static_assert(sizeof(Identity) > text);

int main() {
  launch({.ranks = 2}, [](World& world) {
    using Model = mine::models::Gpt<Cpu, float>;
    const Model model(world.placement(), {.vocabulary = 4, .context = 3, .width = 8, .layers = 1, .heads = 2});
    // Only the position tells the labels apart.
    const auto tokens = zeros<Model::Tokens>(world.placement(), {2, 3});
    const auto labels = from_values<Model::Tokens>(world.placement(), {2, 3}, {1, 2, 3, 1, 2, 3});
    optim::Sgd optimizer(model.parameters(), {.lr = 0.05});
    for (int step = 0; step < 300; ++step) optimizer.minimize(model.loss(tokens, labels));
    const float loss = item(to_global<Broadcast>(model.loss(tokens, labels)));
    check(loss < 0.1F, "the copy learns, but its loss is " + std::to_string(loss));
  });
}
