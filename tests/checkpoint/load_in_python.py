"""Loads a checkpoint of the tests' noisy_net into PyTorch, and compares the outputs."""

import sys

import torch
from safetensors.torch import load_file
from torch import nn

model = nn.Sequential(
    nn.Linear(6, 48),
    nn.Unflatten(1, (12, 4)),
    nn.BatchNorm1d(12),
    nn.Flatten(),
    nn.ReLU(),
    nn.Dropout(0.3),
    nn.Linear(48, 24),
    nn.Tanh(),
    nn.Linear(24, 3),
).eval()
tensors = load_file(sys.argv[1])
assert not torch.allclose(model(tensors["value/input"]), tensors["value/output"])
model.load_state_dict({name: tensor for name, tensor in tensors.items() if "/" not in name})
torch.testing.assert_close(model(tensors["value/input"]), tensors["value/output"])
print("the outputs agree")
