"""Writes a TorchScript classifier for `fine_tune`. A pretrained model is exported the same way."""

import argparse

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, stride=2, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(7),
            nn.Flatten(),
            nn.Dropout(0.1),
        )
        self.head = nn.Linear(16 * 7 * 7, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.features(images))
        return logits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    torch.manual_seed(0)
    # Scripting keeps the training and eval modes. Tracing would fix one of them for good.
    torch.jit.save(torch.jit.script(Classifier()), parser.parse_args().file)
