"""What is trained: finding the workload that --workload names."""

import importlib
import runpy
import signal
from pathlib import Path

import torch

from common.errors import BadInput
from common.runtime import signals
from common.settings import Settings
from common.workload import Workload
from common.world import World

BUILT_IN = {"images": "Images", "llm": "LLM"}  # each one's folder, and its class


def load_workload(cfg: Settings, world: World) -> Workload:
    """Prepare the data, and fill in the settings that cfg left to the workload."""
    workload = workload_class(cfg.workload)(cfg, world)
    workload.sampler()  # refuses batch sizes that do not divide, before any model is built
    # Until now, SIGTERM could end the process at once and lose nothing. From here on it waits.
    signals.listen(signal.SIGTERM)
    torch.manual_seed(cfg.seed)  # so that every rank builds the same initial weights
    return workload


def workload_class(name: str) -> type[Workload]:
    if name in BUILT_IN:
        return getattr(importlib.import_module(f"common.workloads.{name}.workload"), BUILT_IN[name])
    if not (name.endswith(".py") and Path(name).is_file()):
        raise BadInput(f"--workload must be images, llm or a .py file that exists, not {name!r}")
    names = runpy.run_path(name, run_name="workload")
    found = [
        value
        for value in names.values()
        if isinstance(value, type)
        and issubclass(value, Workload)
        and value.__module__ == names["__name__"]
    ]
    if len(found) != 1:
        raise BadInput(f"{name} must define one subclass of common.Workload, not {len(found)}")
    return found[0]
