"""A figure for each lab. The numbers are those of its page."""

import itertools
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from .canvas import BLUE, GREY, ORANGE, PALE, PINK, RED, SKY, canvas
from .timelines import LIGHT_GREEN, Task, draw

RANK_COLOURS = np.array([SKY, ORANGE, LIGHT_GREEN])


def cells(axes: Any, texts: Any, colours: Any, left: float = 0, top: float = 0) -> None:
    """A matrix of unit squares. One colour may stand for a row, a column or all."""
    colours = np.broadcast_to(colours, np.shape(texts))
    for (row, column), text in np.ndenumerate(texts):
        x, y = left + column, top + row
        axes.add_patch(Rectangle((x, y), 1, 1, fc=colours[row, column], ec="white", lw=1.5))
        axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", fontsize=8)


def bare(axes: Any, width: float, height: float, ranks: int = 0) -> None:
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[])
    axes.set_yticks(np.arange(ranks) + 0.5, [f"rank {rank}" for rank in range(ranks)])
    axes.tick_params(left=False, bottom=False)
    axes.spines[:].set_visible(False)


def lab_all_reduce() -> Figure:
    ranks = 4
    values = np.outer(10 ** np.arange(ranks), np.arange(1, ranks + 1))
    figure, laps = canvas(3.8, rows=2, columns=ranks, sharey=True)
    for is_adding, panels in zip((True, False), laps):
        for turn, axes in enumerate(panels, start=-1):
            before, colours = values.copy(), np.full(values.shape, PALE)
            for rank in range(ranks if turn >= 0 else 0):
                chunk, neighbour = (rank - turn + (not is_adding)) % ranks, (rank + 1) % ranks
                kept = before[neighbour, chunk] if is_adding else 0
                values[neighbour, chunk] = kept + before[rank, chunk]
                colours[neighbour, chunk] = ORANGE if is_adding else SKY
            cells(axes, values, colours)
            bare(axes, ranks, ranks, ranks)
            axes.set_xticks(np.arange(ranks) + 0.5, range(ranks), color=GREY, fontsize=8)
            lap = "add_lap" if is_adding else "copy_lap"
            axes.set_title(f"after turn {turn}" if turn >= 0 else f"before {lap}", fontsize=10)
    figure.supxlabel("Each column is a chunk. A coloured chunk has just arrived.", fontsize=10)
    return figure


def lab_ddp() -> Figure:
    sizes, limit = {}, 300
    for layer, (inputs, outputs) in enumerate(itertools.pairwise([5, 7, 13, 3, 11, 2]), start=1):
        sizes[f"weight {layer}"], sizes[f"bias {layer}"] = 8 * inputs * outputs, 8 * outputs
    figure, axes = canvas(1.9)
    colours, start, held = iter([SKY, ORANGE, LIGHT_GREEN, PINK]), 0, 0
    texts = [f"{name}\n{size}" for name, size in reversed(sizes.items())]
    for end, size in enumerate(reversed(sizes.values()), start=1):
        held += size
        if held >= limit:
            cells(axes, [texts[start:end]], next(colours), left=start)
            axes.annotate("", (end - 0.1, 1.7), (end - 0.1, 1), arrowprops={"arrowstyle": "->"})
            axes.text(end - 0.05, 1.75, f"all-reduce of\n{held} bytes", ha="right", va="top")
            start, held = end, 0
    bare(axes, len(sizes), 2.6)
    axes.set_title("The backward pass goes from left to right. Each colour is a bucket.")
    return figure


def lab_zero() -> Figure:
    ranks, size, length = 3, 10, 4
    places = np.arange(ranks * length)
    names = np.tile(np.where(places < size, places.astype(str), "pad"), (ranks, 1))
    is_own = places // length == np.arange(ranks)[:, None]
    owners = np.where(places < size, RANK_COLOURS[places // length], PALE)
    stages = {
        "1. Each rank has all parameters": (places < size, np.array(PALE)),
        "2. It gets its shard of the mean gradient": (is_own, owners),
        "3. Its optimizer updates that shard alone": (is_own, owners),
        "4. An all-gather brings it the other shards": (places < size, owners),
    }
    figure, panels = canvas(3, rows=2, columns=2, sharey=True)
    for axes, (title, (is_held, colours)) in zip(panels.flat, stages.items()):
        cells(axes, np.where(is_held, names, ""), np.where(is_held, colours, "white"))
        bare(axes, len(places), ranks, ranks)
        axes.set_title(title, fontsize=10)
    return figure


def lab_fsdp() -> Figure:
    layers, ranks = 8, 4
    order = np.array([*range(1, layers + 1), *range(layers, 0, -1)])
    times, shards = np.arange(len(order)), layers / ranks
    figure, axes = canvas(3.2)
    axes.bar(times, shards, width=1, color=SKY, label="this rank's shards of all layers")
    axes.bar(times, 1, width=0.7, bottom=shards, color=ORANGE, label="the layer that is gathered")
    label = "if gathered layers were kept for backward"
    axes.step(times, shards + order, where="mid", color=RED, label=label)
    axes.axhline(layers, color=BLUE, ls=":", label="the whole model")
    axes.set_xticks(times, [f"{'F' if t < layers else 'B'}{n}" for t, n in zip(times, order)])
    axes.set(ylabel="weights held, in whole layers", ylim=(0, 14), yticks=range(0, 11, 2))
    axes.set_xlabel("the forward pass (F) and the backward pass (B) of each layer")
    axes.legend(loc="upper center", ncols=2)
    return figure


def lab_tensor() -> Figure:
    inputs, up = np.array([[1, 2]]), np.array([[1, 0], [0, 1], [1, 1], [1, -1]])
    down = np.array([[1, 2, 3, 4], [5, 6, 7, 8]])
    figure, axes = canvas(2.7)
    partials = []
    for rank, units in enumerate(np.split(np.arange(len(up)), 2)):
        hidden = np.maximum(inputs @ up[units].T, 0)
        partials.append(hidden @ down[:, units].T)
        matrices = {
            "inputs": inputs,
            "its rows of up": up[units],
            "hidden": hidden,
            "its columns of down": down[:, units],
            "partial": partials[-1],
        }
        middle = 2 + 2.8 * rank
        axes.text(0, middle, f"rank {rank}", va="center")
        for number, (name, matrix) in enumerate(matrices.items()):
            left, colour = 2 + 3.3 * number, RANK_COLOURS[rank] if number else PALE
            cells(axes, matrix, colour, left, top=middle - len(matrix) / 2)
            axes.text(left + 1, 0.6, name if rank == 0 else "", ha="center", fontsize=9)
            tip = (left + 3.2, middle) if name != "partial" else (left + 4.4, 3.1 + 0.6 * rank)
            axes.annotate("", tip, (left + 2.1, middle), arrowprops={"arrowstyle": "->"})
    cells(axes, sum(partials), PALE, left=19.8, top=2.9)
    axes.text(20.8, 0.6, "all-reduce", ha="center", fontsize=9)
    bare(axes, 22, 6)
    axes.set_aspect("equal")
    return figure


def lab_pipeline() -> Figure:
    stages, whole_pass = 3, 40
    figure, panels = canvas(3.8, rows=2, sharex=True)
    for axes, count in zip(panels, (1, 4)):
        slot, turning_point = whole_pass / count, count + stages - 1
        rows: dict[str, list[Task]] = {f"rank {rank}": [] for rank in range(stages)}
        for (rank, tasks), n in itertools.product(enumerate(rows.values()), range(count)):
            back = turning_point + (stages - 1 - rank) + n
            tasks.append(Task((rank + n) * slot, slot, f"F{n + 1}", SKY))
            tasks.append(Task(back * slot, slot, f"B{n + 1}", LIGHT_GREEN))
        draw(axes, "The whole batch at once" if count == 1 else "Four micro-batches", rows)
    panels[1].set_xlabel("milliseconds")
    return figure
