"""Augmentation: mirror half of the time, and shift by up to a sixteenth of the side."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from common.sampling import Pick
from common.world import World

REACH = 16


class Moves(NamedTuple):
    """For each image: whether to mirror it, and then the top and left of its window."""

    mirror: np.ndarray
    corner: np.ndarray


def moves(pick: Pick, size: int) -> Moves:
    """They come from the pick's dice, on the CPU, so every loader and device makes the same."""
    if pick.seeds is None:
        count = len(pick.indices)
        return Moves(np.zeros(count, np.int64), np.zeros((count, 2), np.int64))
    reach = size // REACH
    rest, top = np.divmod(pick.seeds, 2 * reach + 1)
    rest, left = np.divmod(rest, 2 * reach + 1)
    mirror = rest % 2
    return Moves(mirror, np.stack([top - reach, np.where(mirror, reach - left, left - reach)], 1))


def shift(pixels: torch.Tensor, corner: np.ndarray, world: World) -> torch.Tensor:
    """Move a whole batch of N x size x size x 3 bytes at once, where it lies."""
    if not corner.any():
        return pixels
    count, size = pixels.shape[:2]
    reach = size // REACH
    padded, side = F.pad(pixels, (0, 0, reach, reach, reach, reach)), size + 2 * reach
    # A view of the line that begins at each pixel; then one lookup copies the chosen lines.
    lines = padded.flatten().unfold(0, 3 * size, 3)
    top, left = corner.T + reach
    first = (np.arange(count) * side + top) * side + left
    chosen = world.put(torch.from_numpy(first[:, None] + side * np.arange(size)).flatten())
    return lines.index_select(0, chosen).view(pixels.shape)
