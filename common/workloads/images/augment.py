"""Augmentation: mirror half of the time, and shift by up to a sixteenth of the side."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from common.sampling import Pick
from common.world import World

SHIFT_DIVISOR = 16


class Moves(NamedTuple):
    """For each image: whether to mirror it, and then the top and left of its window."""

    mirror: np.ndarray
    corner: np.ndarray


def moves(pick: Pick, size: int) -> Moves:
    """They come from the samples' seeds, so every loader and every device makes the same."""
    if pick.seeds is None:
        count = len(pick.indices)
        return Moves(np.zeros(count, np.int64), np.zeros((count, 2), np.int64))
    limit = size // SHIFT_DIVISOR
    rest, top = np.divmod(pick.seeds, 2 * limit + 1)
    rest, left = np.divmod(rest, 2 * limit + 1)
    mirror = rest % 2
    top, left = top - limit, left - limit
    return Moves(mirror, np.stack([top, np.where(mirror, -left, left)], axis=1))


def shift(pixels: torch.Tensor, corner: np.ndarray, world: World) -> torch.Tensor:
    """Move a whole batch of N x size x size x 3 bytes at once, where it lies."""
    if not corner.any():
        return pixels
    count, size = pixels.shape[:2]
    limit = size // SHIFT_DIVISOR
    padded, side = F.pad(pixels, (0, 0, limit, limit, limit, limit)), size + 2 * limit
    # A view of the line that begins at each pixel; then one lookup copies the chosen lines.
    lines = padded.flatten().unfold(0, 3 * size, 3)
    top, left = corner.T + limit
    first = (np.arange(count) * side + top) * side + left
    chosen = world.put(torch.from_numpy(first[:, None] + side * np.arange(size)).flatten())
    return lines.index_select(0, chosen).view(pixels.shape)
