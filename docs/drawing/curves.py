"""Figures of losses, speeds and data."""

import re
import runpy

import numpy as np
from matplotlib.figure import Figure

from .canvas import BLUE, GREEN, GREY, ORANGE, RED, ROOT, SKY, canvas, measured


def tour() -> Figure:
    runs = measured("tour")
    figure, (left, right) = canvas(3.3, columns=2, width_ratios=[3, 2])
    colours = [SKY, ORANGE, BLUE, RED]
    lines = [("-", 9), ("-", 4), ("o", 1), ("x", 1)]  # so that each shows through the others
    for (name, run), colour, (line, width) in zip(runs.items(), colours, lines):
        steps, losses = [int(step) for step in run["loss"]], list(run["loss"].values())
        left.plot(steps, losses, line, color=colour, lw=width, ms=9, mfc="none", label=name)
    left.set(title="The same loss", xlabel="step", ylabel="training loss")
    left.legend()
    bars = right.bar([name[:2] for name in runs], [run["state_mb"] for run in runs.values()])
    for bar, colour in zip(bars, colours):
        bar.set_color(colour)
    right.bar_label(bars, fmt="{:.2f}")
    right.set(title="FSDP halves each rank's state", xlabel="chapter", ylabel="MB per rank")
    right.margins(y=0.1)
    return figure


def stripes() -> Figure:
    images, labels = runpy.run_path(str(ROOT / "01_intro/minimal.py"))["stripes"](200, 1).tensors
    figure, panels = canvas(1.15, columns=10)
    for label, axes in enumerate(panels):
        image = images[labels == label][0].permute(1, 2, 0)
        axes.imshow((image / 5 + 0.5).clamp(0, 1).numpy())
        axes.set_title(f"label {label}", loc="center", fontsize=9)
        axes.axis("off")
    return figure


def descent() -> Figure:
    def loss(w: np.ndarray) -> np.ndarray:
        return (3 * w - 6) ** 2

    figure, panels = canvas(2.8, columns=3, sharey=True)
    verdicts = {0.005: "too small", 0.03: "good", 0.12: "too large"}
    for axes, (rate, verdict) in zip(panels, verdicts.items()):
        path = [1.0]
        for _ in range(4):
            path.append(path[-1] - rate * 6 * (3 * path[-1] - 6))
        everywhere = np.linspace(0, 4, 100)
        axes.plot(everywhere, loss(everywhere), color=GREY)
        axes.plot(path, loss(np.array(path)), "o-", color=RED, ms=5, lw=1)
        axes.annotate("start", (1, 9), (0.05, 3), arrowprops={"arrowstyle": "->"})
        axes.set(title=f"rate {rate}: {verdict}", xlabel="w")
    panels[0].set_ylabel("loss")
    return figure


def learning_rates() -> Figure:
    figure, axes = canvas(3)
    for (rate, losses), colour in zip(measured("learning_rates").items(), [ORANGE, BLUE, RED]):
        axes.plot(range(1, len(losses) + 1), losses, "o-", color=colour, label=f"--lr {rate}")
    axes.axhline(np.log(10), color=GREY, ls=":", label="guessing: 2.30")
    axes.set(xlabel="epoch", ylabel="training loss", ylim=(0, None))
    axes.legend(loc="lower left")
    return figure


def speedups() -> Figure:
    """Drawn from the table in docs/performance.md."""
    section = (ROOT / "docs/performance.md").read_text().split("### The speed-ups")[1]
    rows = re.findall(r"^\| (.+?) \| ([\d,]+) \| (\d+) \|", section.split("\n#")[0], re.MULTILINE)
    names = [rows[0][0], *(f"+ {name}" for name, _, _ in rows[1:])]
    figure, (left, right) = canvas(3.3, columns=2, sharey=True, width_ratios=[2, 1])
    speeds = left.barh(names, [int(speed.replace(",", "")) for _, speed, _ in rows], color=BLUE)
    peaks = right.barh(names, [int(peak) for _, _, peak in rows], color=ORANGE)
    for axes, bars, title in (left, speeds, "Images per second"), (right, peaks, "Peak memory, MB"):
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=title, xticks=[])
        axes.spines["bottom"].set_visible(False)
        axes.margins(x=0.17)
    left.invert_yaxis()
    return figure


def scaling() -> Figure:
    """Chapter 04's worked example. Times are in milliseconds."""
    gpus = np.arange(1, 17)
    fixed, shared, all_reduce = 10, 190, 2 * (gpus - 1) / gpus * 4
    strong = (fixed + shared) / (fixed + shared / gpus + all_reduce)
    weak = gpus * (fixed + shared) / (fixed + shared + all_reduce)
    figure, axes = canvas(3.6)
    axes.plot(gpus, gpus, ":", color=GREY, label="perfect")
    axes.plot(gpus, weak, color=BLUE, label="weak scaling: the batch grows with the GPUs")
    axes.plot(gpus, strong, color=RED, label="strong scaling: the batch stays")
    axes.plot(8, 7.2, "^", color=GREEN, label="published for ResNet-50, with DALI: 7.2")
    axes.plot(8, 6, "s", color=ORANGE, label="published for ResNet-50: about 6")
    axes.set(xlabel="GPUs", ylabel="speed-up over one GPU", xticks=[1, 2, 4, 8, 16])
    axes.legend()
    return figure


def estimate() -> Figure:
    links = measured("estimate")
    places = np.arange(len(links))
    alone = np.median([link["alone"] for link in links.values()])
    figure, panels = canvas(3.2, columns=2, sharey=True)
    for axes, name in zip(panels, ["ddp", "fsdp"]):
        for kind, colour, shift in ("predicted", SKY, -0.2), ("measured", BLUE, 0.2):
            seconds = [link[f"{name} {kind}"] for link in links.values()]
            bars = axes.bar(places + shift, seconds, 0.4, color=colour, label=kind)
            axes.bar_label(bars, fmt="{:.1f}")
        axes.axhline(alone, color=RED, ls=":", label="one rank alone")
        axes.set_xticks(places, links)
        axes.set(title=f"{name.upper()} on two CPU ranks", xlabel="--link")
        axes.margins(y=0.1)
    panels[0].set_ylabel("seconds a step")
    panels[0].legend()
    return figure


def imported_files() -> Figure:
    counts = measured("imported_files")
    first, *later = counts
    figure, axes = canvas(1.9)
    names = [f"import {first}", *(f"+ {name}" for name in later)]
    axes.bar_label(axes.barh(names, list(counts.values()), color=BLUE), fmt="{:,.0f}", padding=3)
    axes.set_xlabel("files that each rank has opened before it starts work")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    return figure


def container() -> Figure:
    runs = measured("container")
    epochs = range(1, len(runs["host"]) + 1)
    figure, axes = canvas(2.6)
    axes.plot(epochs, runs["host"], color=SKY, lw=5, label="on the host")
    axes.plot(epochs, runs["container"], "o", color=RED, label="in a container")
    axes.set(xlabel="epoch", ylabel="training loss", xticks=epochs, ylim=(0, 2.5))
    axes.legend()
    return figure
