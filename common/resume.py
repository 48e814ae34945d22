"""What may and may not change when a run is resumed."""

from pathlib import Path
from typing import Any

from common.errors import BadInput
from common.steps import total_steps
from common.workload import Workload


def identity(workload: Workload) -> dict[str, Any]:
    """All that decides the loss curve. Ranks, chapter, loader, device and precision are free."""
    cfg = workload.cfg
    return {
        "workload": type(workload).__name__.lower(),
        **workload.identity,
        "seed": cfg.seed,
        "lr": cfg.lr,
        "batch_size": cfg.batch_size,
        "steps": total_steps(workload),
    }


def check_same_run(out: Path, then: dict[str, Any], now: dict[str, Any]) -> None:
    names = ["workload"] if then["workload"] != now["workload"] else list(then)
    changes = [
        f"--{name.replace('_', '-')} was {then[name]} and is now {now.get(name)}"
        + {"data": " (by content)", "steps": " (the schedule's length, or --epochs)"}.get(name, "")
        for name in names
        if then[name] != now.get(name)
    ]
    if changes:
        raise BadInput(
            f"{out} holds a different run: {'; '.join(changes)}. To resume it, give the "
            f"settings in {out / 'config.yaml'}. To start a new one, choose another --out."
        )
