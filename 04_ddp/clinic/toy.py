"""The data and the model of all the clinic's cases. There is no bug in this file."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def points(count: int, seed: int) -> TensorDataset:
    """Points with 8 coordinates. The label says which of the first 4 is the largest."""
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :4].argmax(dim=1))


def build_model() -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(8, 32),
        nn.ReLU(),
        nn.Linear(32, 4),
    )


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    """The share of 200 held-out points that the model gets right."""
    inputs, labels = points(200, seed=2).tensors
    return (model(inputs).argmax(dim=1) == labels).float().mean().item()
