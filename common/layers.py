"""Things done to a model from outside, whatever its architecture."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from common.torch_compat import BatchNorm

# On a CPU, glibc keeps the memory of freed activations unless it is asked to give it back.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def has_batchnorm(model: nn.Module) -> bool:
    return any(isinstance(layer, BatchNorm) for layer in model.modules())


def running_statistics(model: nn.Module) -> list[torch.Tensor]:
    layers = [layer for layer in model.modules() if isinstance(layer, BatchNorm)]
    return [buffer for layer in layers for buffer in layer.buffers()]


@contextmanager
def unchanged(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Undo whatever is done to these tensors in here."""
    before = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, old in zip(tensors, before):
            tensor.data.copy_(old)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The composite layers in a model's outermost stacks: decoder layers, residual blocks."""
    if not isinstance(model, nn.Sequential | nn.ModuleList):
        return [block for child in model.children() for block in repeated_blocks(child)]
    return [
        layer
        for layer in model
        if list(layer.children())
        and next(layer.parameters(), None) is not None
        and not isinstance(layer, nn.ModuleList | nn.ModuleDict)
    ]


def recompute_activations(block: nn.Module) -> None:
    """Activation checkpointing: keep only the block's input, and run it again during backward.

    The block's class is swapped for a subclass. A wrapper would rename its weights in checkpoints.
    """
    plain: Any = type(block)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            # The second run must not count the batch into BatchNorm's statistics again.
            kwargs["context_fn"] = lambda: (nullcontext(), unchanged(running_statistics(self)))
            if _malloc_trim and not torch.cuda.is_initialized():
                _malloc_trim(0)
        return checkpoint(plain.forward, self, *args, use_reentrant=False, **kwargs)

    block.__class__ = type(plain.__name__, (plain,), {"forward": forward})
