#include <detddp/detddp.h>
#include <torch/torch.h>

#include <iostream>

#include "migration/parts.h"

int main() {
  const detddp::Job job(detddp::JobOptions(/*seed=*/42, /*replicas=*/4));
  auto model = make_net();
  detddp::DetDDP ddp(job, model);
  torch::optim::Adam optimizer(model->parameters(), 1e-2);
  auto dataset = Points().map(torch::data::transforms::Stack<>());
  auto loader = torch::data::make_data_loader(dataset, detddp::DetSampler(job, 2000, 100), 100);

  for (int epoch = 0; epoch < 3; ++epoch) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      auto output = ddp.forward(batch.data);
      torch::nn::functional::cross_entropy(output, batch.target).backward();
      optimizer.step();
    }
  }
  std::cout << "accuracy " << accuracy_of(model) << '\n';
}
