"""The chores of a training script. The loop itself stays in each chapter's train.py.

The names below are the public interface; everything else may move.
"""

from common import torch_compat as _  # noqa: F401 (first: the rest needs a recent torch)

# isort: split
from common.errors import BadInput
from common.layers import has_batchnorm, recompute_activations
from common.run import Run
from common.runtime.container import check_container
from common.runtime.program import program
from common.sampling import Pick
from common.settings import Settings, read_settings
from common.workload import Batch, Workload, load_workload
from common.workloads.images.workload import image_datasets
from common.world import World, find_world

__all__ = [
    "BadInput",
    "Batch",
    "Pick",
    "Run",
    "Settings",
    "Workload",
    "World",
    "check_container",
    "find_world",
    "has_batchnorm",
    "image_datasets",
    "load_workload",
    "program",
    "read_settings",
    "recompute_activations",
]
