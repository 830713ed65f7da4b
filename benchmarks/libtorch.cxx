// The peer for build time: three layers and a training loop in PyTorch's C++ interface. Only run.py compiles it.
#include <torch/torch.h>

#include <iostream>

int main() {
  namespace nn = torch::nn;
  nn::Sequential model(nn::Linear(784, 64), nn::ReLU(), nn::Linear(64, 32), nn::ReLU(), nn::Linear(32, 10));
  torch::optim::SGD optimizer(model->parameters(), 0.01);
  const auto x = torch::randn({64, 784});
  const auto labels = torch::randint(10, {64}, torch::kLong);
  for (int step = 0; step < 10; ++step) {
    optimizer.zero_grad();
    const auto loss = nn::functional::cross_entropy(model->forward(x), labels);
    loss.backward();
    optimizer.step();
    std::cout << loss.item<float>() << '\n';
  }
}
