"""What ranks send each other."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from .canvas import BLUE, GREY, ORANGE, PALE, RED, SKY, canvas

# A row for each rank.
GRADIENTS = np.array([[1, 2, 3], [10, 20, 30], [100, 200, 300]])


def grid(axes: Any, values: np.ndarray, colours: np.ndarray, left: float = 0) -> None:
    """A zero is drawn as an empty place."""
    for (rank, column), value in np.ndenumerate(values):
        colour = colours[rank, column] if value else "white"
        axes.add_patch(Rectangle((left + column, rank - 0.4), 1, 0.8, fc=colour, ec="#bbbbbb"))
        axes.text(left + column + 0.5, rank, value or "", ha="center", va="center", fontsize=9)
    axes.set(xlim=(-0.1, left + 3.1), ylim=(2.5, -0.5), xticks=[])
    axes.set_yticks(range(3), [f"rank {rank}" for rank in range(3)])
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)


def collectives() -> Figure:
    own, first = np.eye(3, dtype=int), np.array([[1], [0], [0]])
    sums = np.tile(GRADIENTS.sum(axis=0), (3, 1))
    operations = {
        "broadcast: all get rank 0's": (GRADIENTS * first, np.tile(GRADIENTS[0], (3, 1))),
        "all-reduce: all get the sum": (GRADIENTS, sums),
        "reduce-scatter: each gets a part of the sum": (GRADIENTS, sums * own),
        "all-gather: all get every part": (sums * own, sums),
    }
    figure, panels = canvas(3.4, rows=2, columns=2)
    for axes, (title, (before, after)) in zip(panels.flat, operations.items()):
        grid(axes, before, np.full((3, 3), PALE))
        grid(axes, after, np.full((3, 3), SKY), left=4)
        axes.annotate("", (3.9, 1), (3.1, 1), arrowprops={"arrowstyle": "->"})
        axes.set_title(title, fontsize=10)
    return figure


def ring() -> Figure:
    ranks, values = 3, GRADIENTS.copy()
    figure, panels = canvas(1.9, columns=5, sharey=True)
    grid(panels[0], values, np.full((3, 3), PALE))
    panels[0].set_title("at the start", fontsize=10)
    for turn, axes in enumerate(panels[1:]):
        adding, before, colours = turn < ranks - 1, values.copy(), np.full((3, 3), PALE)
        for rank in range(ranks):
            part, neighbour = (rank - turn) % ranks, (rank + 1) % ranks
            kept = before[neighbour, part] if adding else 0
            values[neighbour, part] = kept + before[rank, part]
            colours[neighbour, part] = ORANGE if adding else SKY
        grid(axes, values, colours)
        axes.set_title(f"turn {turn + 1}: {'add' if adding else 'copy'}", fontsize=10)
    figure.supxlabel(
        "In each turn, 0 sends to 1, 1 to 2, and 2 to 0. A coloured part has just arrived.",
        fontsize=10,
    )
    return figure


def traffic() -> Figure:
    gpus = np.arange(1, 17)
    figure, axes = canvas(3)
    axes.plot(gpus, 2 * (gpus - 1), "o-", color=RED, label="hub: 2 x (N - 1)")
    axes.plot(gpus, 4 * (gpus - 1) / gpus, "o-", color=BLUE, label="ring: 4 x (N - 1) / N")
    axes.set(xlabel="GPUs, N", ylabel="copies of the model", xticks=[1, 2, 4, 8, 16])
    axes.set_title("What GPU 0 sends and receives in one step")
    axes.grid(axis="y", color=GREY, alpha=0.15)
    axes.legend()
    return figure
