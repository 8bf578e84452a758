"""Writes the TorchScript modules that script_test.cpp trains, into the given folder."""

import sys

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 8)
        self.recurrent = nn.LSTM(8, 8, num_layers=2, dropout=0.3, batch_first=True)
        self.norm = nn.BatchNorm1d(8)
        self.dropout = nn.Dropout(0.2)
        self.output = nn.Linear(8, 7, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, tokens, scale: float):
        states, _ = self.recurrent(self.embedding(tokens))
        pooled = self.dropout(self.norm(states.transpose(1, 2))).mean(2)
        return self.output(nn.functional.gelu(pooled * scale + 1)), pooled


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
        self.calls = 0

    def forward(self, values):
        self.calls += 1
        return self.layer(values) * self.calls


class Hoarder(nn.Module):
    history: list[int]

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
        self.history = [0]
        self.average = torch.ones(3)
        self.best = float("nan")

    def forward(self, values, change: str):
        if change == "history":
            self.history.append(1)
        if change == "average":
            self.average.mul_(0.5)
        return self.layer(values).mean()


class Forker(nn.Module):
    def forward(self, values):
        return torch.jit.wait(torch.jit.fork(torch.neg, values))


torch.manual_seed(0)
torch.jit.script(Hoarder()).save(f"{sys.argv[1]}/hoarder.pt")
torch.jit.script(Forker()).save(f"{sys.argv[1]}/forker.pt")
torch.jit.script(Tagger()).save(f"{sys.argv[1]}/tagger.pt")
torch.jit.script(Counter()).save(f"{sys.argv[1]}/counter.pt")
layers = nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.2), nn.Linear(9, 3))
torch.jit.trace(layers.eval(), torch.ones(2, 6)).save(f"{sys.argv[1]}/traced.pt")
