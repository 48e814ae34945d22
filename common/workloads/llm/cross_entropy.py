"""Cross-entropy over a large vocabulary, in little more memory than the logits take.

F.cross_entropy needs three or four more tensors of their size, all in 32 bits. With a small model
or activation checkpointing, those are most of a step's memory.
"""

from typing import Any

import torch
import torch.nn.functional as F

SLICE = 1 << 22  # logits at a time


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, dtype: torch.dtype) -> Any:
        rows = max(1, SLICE // logits.shape[1])
        ctx.save_for_backward(logits, targets)
        ctx.rows, ctx.dtype = rows, dtype
        slices = zip(logits.split(rows), targets.split(rows))
        return sum(F.cross_entropy(x.to(dtype), y, reduction="sum") for x, y in slices)

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        logits, targets = ctx.saved_tensors
        logits = logits.detach()
        for part, wanted in zip(logits.split(ctx.rows), targets.split(ctx.rows)):
            # The gradient is the probabilities, less 1 at the target. It takes the logits' place.
            wanted, counts = wanted[:, None].clamp(min=0), (wanted[:, None] >= 0).to(ctx.dtype)
            gradient = part.softmax(dim=1, dtype=ctx.dtype).scatter_add_(1, wanted, -counts)
            torch.mul(gradient, counts * scale, out=part)
        return logits, None, None


def summed_cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Worked out in `dtype`. A target of -100 counts for nothing. Backward overwrites `logits`."""
    return _CrossEntropy.apply(logits.flatten(0, -2), targets.flatten(), dtype)
