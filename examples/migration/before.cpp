#include <torch/torch.h>

#include <iostream>

#include "migration/parts.h"

int main() {
  torch::manual_seed(42);
  auto model = make_net();
  torch::optim::Adam optimizer(model->parameters(), 1e-2);
  auto dataset = Points().map(torch::data::transforms::Stack<>());
  auto loader = torch::data::make_data_loader(dataset, 100);

  for (int epoch = 0; epoch < 3; ++epoch) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      auto output = model->forward(batch.data);
      torch::nn::functional::cross_entropy(output, batch.target).backward();
      optimizer.step();
    }
  }
  std::cout << "accuracy " << accuracy_of(model) << '\n';
}
