"""What a checkpoint holds. torch.distributed.checkpoint lets each rank write its own shards, and
cuts them anew on loading, so one format serves every chapter and any number of ranks."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

from common.runtime.shards import stored_buffers
from common.runtime.team import Team

warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")


class TrainingState:
    """Trained weights, buffers and optimizer state, by the names of the unwrapped model.

    The optimizer's settings are left out: they belong to the machine (`fused`) or the step (`lr`).
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, team: Team) -> None:
        self.model, self.optimizer, self.team = model, optimizer, team
        names = {weight: name for name, weight in model.named_parameters()}
        self.weights = {names[w]: w for group in optimizer.param_groups for w in group["params"]}

    def _tensors(self) -> dict[str, Any]:
        named = self.weights | stored_buffers(self.model)
        return {f"model.{name}": tensor.detach() for name, tensor in named.items()}

    def share_buffers(self) -> None:
        """Each rank has its own BatchNorm statistics. Rank 0's are the run's."""
        if self.team.size > 1:
            for buffer in stored_buffers(self.model).values():
                dist.broadcast(buffer, src=0)

    def is_finite(self) -> bool:
        shards = [t.to_local() if isinstance(t, DTensor) else t for t in self._tensors().values()]
        return all(self.team.all_gather(all(bool(shard.isfinite().all()) for shard in shards)))

    def save(self, folder: Path) -> None:
        tensors = self._tensors()
        for name, weight in self.weights.items():
            for key, value in self.optimizer.state.get(weight, {}).items():
                tensors[f"optimizer.{name}.{key}"] = value
        # To copy ahead, the writer would take hold of GPU 0, even under --device cpu.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        try:
            dcp.save(tensors, storage_writer=writer, process_group=self.team.group)
        except dcp.CheckpointException as error:
            rank, (cause, _) = next(iter(error.failures.items()))
            raise OSError(f"rank {rank} could not write: {cause}") from None

    def load(self, folder: Path) -> None:
        """Loading fills tensors in place, so make room for whatever state the optimizer had."""
        tensors = self._tensors()
        stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        slots = {key: key.split(".", 1)[1].rsplit(".", 1) for key in stored if key not in tensors}
        for key, (name, _) in slots.items():
            about, weight = stored[key], self.weights[name]
            if not isinstance(about, dcp.TensorStorageMetadata):
                tensors[key] = None
            elif about.size == weight.shape:
                tensors[key] = torch.zeros_like(weight)
            else:
                tensors[key] = torch.zeros(about.size, dtype=about.properties.dtype)
        dcp.load(tensors, checkpoint_id=folder, process_group=self.team.group)

        numbers = {name: number for number, name in enumerate(self.weights)}
        whole: dict[str, Any] = self.optimizer.state_dict() | {"state": {}}
        for key, (name, slot) in slots.items():
            whole["state"].setdefault(numbers[name], {})[slot] = tensors[key]
        self.optimizer.load_state_dict(whole)
