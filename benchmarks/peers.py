"""The workloads of bench_train in PyTorch. It prints one line of samples/s for each.

Start `ddp` and `apart` as two processes, with `detddp run -n 2 --`. The processes of `apart` train
on half a batch each and never communicate, which no data-parallel library can beat with the same
kernels.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

BATCHES = 8
WARM_UP_STEPS = 5
WIDTH, HEADS, CONTEXT, VOCABULARY, DROPOUT = 128, 4, 64, 256, 0.1


class TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.into_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(DROPOUT))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(DROPOUT),
        )

    def forward(self, values: Tensor) -> Tensor:
        parts = self.into_heads(values).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = parts.unbind()
        heads = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=DROPOUT, is_causal=True
        )
        values = values + self.from_heads(heads.transpose(1, 2).flatten(2))
        values = values + self.feed_forward(values)
        return values


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.positions = nn.Parameter(0.05 * torch.randn(CONTEXT, WIDTH))
        layers = [TransformerLayer() for _ in range(4)]
        self.body = nn.Sequential(nn.Dropout(DROPOUT), *layers, nn.LayerNorm(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        values = self.body(self.embedding(tokens) + self.positions)
        return functional.linear(values, self.embedding.weight)


def make_model(workload: str) -> nn.Module:
    if workload == "gpt":
        return Gpt()
    model = nn.Sequential()
    if workload == "mlp":
        for features in (784, 1024):
            model += nn.Sequential(nn.Linear(features, 1024), nn.ReLU(), nn.Dropout(0.1))
        return model.append(nn.Linear(1024, 10))
    for given, made in ((1, 32), (32, 64)):
        convolution = nn.Conv2d(given, made, 3, padding=1)
        convolution.weight.data = convolution.weight.data.to(memory_format=torch.channels_last)
        model += nn.Sequential(convolution, nn.BatchNorm2d(made), nn.ReLU(), nn.MaxPool2d(2))
    return model + nn.Sequential(
        nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def make_optimizer(workload: str, model: nn.Module) -> torch.optim.Optimizer:
    if workload == "cnn":
        return torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    kind = torch.optim.Adam if workload == "mlp" else torch.optim.AdamW
    return kind(model.parameters(), 1e-4, fused=True)


def make_batch(workload: str, processes: int) -> tuple[Tensor, Tensor]:
    size = {"mlp": 256, "cnn": 128, "gpt": 16}[workload] // processes
    if workload == "gpt":
        return torch.randint(VOCABULARY, (size, CONTEXT)), torch.randint(
            VOCABULARY, (size, CONTEXT)
        )
    if workload == "mlp":
        return torch.randn(size, 784), torch.randint(10, (size,))
    images = torch.randn(size, 1, 28, 28).to(memory_format=torch.channels_last)
    return images, torch.randint(10, (size,))


def over_processes(value: float) -> float:
    total = torch.tensor(value)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item()


def samples_per_second(workload: str, mode: str, seconds: float) -> float:
    processes = int(over_processes(1))
    model = make_model(workload)
    if mode == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = make_optimizer(workload, model)
    batches = [make_batch(workload, processes) for _ in range(BATCHES)]

    def mean_seconds(steps: int) -> float:
        start = time.perf_counter()
        for step in range(steps):
            data, target = batches[step % BATCHES]
            optimizer.zero_grad()
            torch.autograd.backward(
                functional.cross_entropy(model(data).flatten(0, -2), target.flatten())
            )
            optimizer.step()
        return (time.perf_counter() - start) / steps

    mean_seconds(WARM_UP_STEPS)
    steps = int(seconds * processes / over_processes(mean_seconds(WARM_UP_STEPS)))
    return over_processes(len(batches[0][0]) / mean_seconds(max(steps, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["single", "ddp", "apart"])
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    torch.set_num_threads(2 if options.mode == "single" else 1)
    if options.mode != "single":
        store = f"file://{os.environ['DETDDP_STORE_FILE']}"
        dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
    for workload in ("mlp", "cnn", "gpt"):
        rate = samples_per_second(workload, options.mode, options.seconds)
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"{rate:.1f} samples/s")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
