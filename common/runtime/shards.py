"""Reading a model's tensors, whether each rank holds them whole or only a shard of them."""

from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor


def stored_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that belong in a file. The others are worked out when the model is built."""
    stored = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor, on the CPU. If it is sharded, every rank must call this."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type)
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    return tensor.detach().cpu().contiguous()


def save_state_dict(model: nn.Module, path: Path, *, write: bool) -> None:
    """Every rank takes part in gathering. Only the one that writes keeps what was gathered."""
    state = {}
    for name, tensor in model.state_dict().items():
        is_tensor = isinstance(tensor, torch.Tensor)  # a layer's extra state may be anything
        gathered = full_tensor(tensor) if is_tensor else tensor
        if write:
            state[name] = gathered
    if write:
        with path.open("wb") as file:
            torch.save(state, file)
