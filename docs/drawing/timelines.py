"""Who works when. Each timeline is worked out from the durations that its chapter assumes."""

from typing import Any, NamedTuple

from matplotlib.figure import Figure

from .canvas import GREY, ORANGE, PINK, SKY, canvas

LIGHT_GREEN = "#8fd9c0"


class Task(NamedTuple):
    start: float
    length: float
    label: str
    colour: str

    @property
    def end(self) -> float:
        return self.start + self.length


def draw(axes: Any, title: str, rows: dict[str, list[Task]]) -> None:
    for row, tasks in enumerate(rows.values()):
        for task in tasks:
            bar = axes.barh(row, task.length, left=task.start, color=task.colour, ec="white")
            axes.bar_label(bar, [task.label], label_type="center", fontsize=8)
    end = max(task.end for tasks in rows.values() for task in tasks)
    axes.axvline(end, color=GREY, ls=":")
    axes.set_title(f"{title}: {end:g} ms")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)


def loader_overlap() -> Figure:
    load, train, batches = 30, 20, range(4)
    figure, (top, bottom) = canvas(3.6, rows=2, sharex=True, height_ratios=[2, 3])
    loads = [Task(n * (load + train), load, f"load {n + 1}", ORANGE) for n in batches]
    steps = [Task(loads[n].end, train, f"train {n + 1}", SKY) for n in batches]
    draw(top, "No workers", {"main process": loads, "GPU": steps})

    loads = [Task(n // 2 * load, load, f"load {n + 1}", ORANGE) for n in batches]
    steps = []
    for n in batches:
        start = max(loads[n].end, steps[-1].end if steps else 0)
        steps.append(Task(start, train, f"train {n + 1}", SKY))
    draw(bottom, "Two workers", {"worker 0": loads[::2], "worker 1": loads[1::2], "GPU": steps})
    bottom.set_xlabel("milliseconds")
    return figure


def data_parallel_step() -> Figure:
    forward, backward, step, copy, gpus = 40, 80, 10, 8, 4
    figure, (top, bottom) = canvas(3.7, rows=2, sharex=True, height_ratios=[1, 4])
    alone = [
        Task(0, forward, "forward", SKY),
        Task(forward, backward, "backward", LIGHT_GREEN),
        Task(forward + backward, step, "optimizer", PINK),
    ]
    draw(top, "One GPU", {"GPU 0": alone})

    work = Task((gpus - 1) * copy, forward / gpus, "forward", SKY)
    back = Task(work.end, backward / gpus, "backward", LIGHT_GREEN)
    rows = {f"GPU {n}": [work, back] for n in range(gpus)}
    for n in range(1, gpus):  # GPU 0 serves the others one after another.
        sent, returned = (n - 1) * copy, back.end + (n - 1) * copy
        rows["GPU 0"] += [Task(sent, copy, "send", ORANGE), Task(returned, copy, "get", ORANGE)]
        rows[f"GPU {n}"] += [Task(sent, copy, "get", ORANGE), Task(returned, copy, "send", ORANGE)]
    rows["GPU 0"].append(Task(rows["GPU 0"][-1].end, step, "optimizer", PINK))
    draw(bottom, "Four GPUs, with GPU 0 as the hub", rows)
    bottom.set_xlabel("milliseconds")
    return figure


def ddp_overlap() -> Figure:
    forward, backward, all_reduce, step, buckets = 40, 20, 15, 10, range(4)
    figure, panels = canvas(3.2, rows=2, sharex=True)
    for axes, overlap in zip(panels, (False, True)):
        parts = [
            Task(forward + n * backward, backward, f"backward {n + 1}", LIGHT_GREEN)
            for n in buckets
        ]
        sends: list[Task] = []
        for n in buckets:
            ready = parts[n].end if overlap else parts[-1].end
            start = max(ready, sends[-1].end if sends else 0)
            sends.append(Task(start, all_reduce, f"bucket {n + 1}", ORANGE))
        work = [Task(0, forward, "forward", SKY), *parts, Task(sends[-1].end, step, "opt.", PINK)]
        title = "With overlap, as DDP does it" if overlap else "Without overlap"
        draw(axes, title, {"GPU": work, "all-reduce": sends})
    panels[1].set_xlabel("milliseconds")
    return figure


def fsdp_overlap() -> Figure:
    gather, run = 10, 15
    figure, panels = canvas(3.2, rows=2, sharex=True)
    for axes, overlap in zip(panels, (False, True)):
        gathers: list[Task] = []
        runs: list[Task] = []
        for n in range(1, 5):
            start = 0.0
            if runs:
                start = runs[-1].start if overlap else runs[-1].end
            gathers.append(Task(start, gather, f"block {n}", ORANGE))
            start = max(gathers[-1].end, runs[-1].end if runs else 0)
            runs.append(Task(start, run, f"run block {n}", SKY))
        title = "With overlap, as FSDP does it" if overlap else "Without overlap"
        draw(axes, title, {"GPU": runs, "all-gather": gathers})
    panels[1].set_xlabel("milliseconds")
    return figure
