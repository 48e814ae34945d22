"""Moving weights into and out of a model that may be sharded, one tensor at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from common.errors import BadInput
from common.workloads.llm.hub import weight_files

FILE_BYTES = 2 << 30


@contextmanager
def weights_on_meta() -> Iterator[None]:
    """Models built in here have weights without data, but real buffers.

    Under plain `torch.device("meta")`, buffers that no file holds, such as RoPE's, would be lost.
    """

    def to_meta(_layer: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        yield
    finally:
        hook.remove()


def allocate(model: nn.Module, weights_on: torch.device, buffers_on: torch.device) -> None:
    """`to_empty`, but tied weights stay tied and buffers keep their values."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    first_name = {weight: name for name, weight in model.named_parameters()}
    ties = {
        name: first_name[weight]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if first_name[weight] != name
    }
    del first_name  # FSDP swaps tensors in place, which it cannot while they are held elsewhere
    model.to_empty(device=weights_on)
    values = {name: buffer.to(buffers_on) for name, buffer in buffers.items()}
    values |= {name: model.get_parameter(first) for name, first in ties.items()}
    for name, value in values.items():
        layer, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(layer), attribute, value)


class StoredWeights:
    """Reads single tensors from a model's safetensors files."""

    def __init__(self, folder: Path, prefix: str) -> None:
        from safetensors import SafetensorError, safe_open

        self.folder = folder
        self.places: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        # Some models were saved without their head, and so without its prefix.
                        self.places[key] = self.places[f"{prefix}.{key}"] = path, key
            except SafetensorError as error:
                raise BadInput(f"{path} is damaged ({error}). Download it again.") from None

    def read(self, name: str, shape: torch.Size) -> torch.Tensor:
        from safetensors import safe_open

        if name not in self.places:
            raise BadInput(f"{self.folder} holds no weight named {name}, which its model needs")
        path, key = self.places[name]
        with safe_open(path, "pt") as file:  # opened anew, so that what was read is let go
            tensor = file.get_tensor(key)
        if tensor.shape != shape:
            raise BadInput(f"{name} in {path} is {tensor.shape}, but config.json makes it {shape}")
        return tensor


def stored_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those that belong in a file, unlike those that are worked out from the configuration."""
    stored = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


@torch.no_grad()
def stream_in(model: nn.Module, read: Callable[[str, torch.Size], torch.Tensor]) -> None:
    """Set each tensor to `read(name, shape)`. A sharded weight keeps only its own slice."""
    for name, weight in (dict(model.named_parameters()) | stored_buffers(model)).items():
        value = read(name, weight.shape)
        if isinstance(weight, DTensor):
            part = distribute_tensor(
                value, weight.device_mesh, weight.placements, src_data_rank=None
            )
            weight.to_local().copy_(part.to_local())
        else:
            weight.copy_(value)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor, on the CPU. If it is sharded, every rank must ask."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type)
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    return tensor.detach().cpu().contiguous()


def save_state_dict(model: nn.Module, path: Path, *, write: bool) -> None:
    gathered = ((name, whole(tensor)) for name, tensor in model.state_dict().items())
    state = {name: tensor for name, tensor in gathered if write}  # all take part, one keeps them
    if write:
        with path.open("wb") as file:
            torch.save(state, file)


def save_safetensors(tensors: dict[str, torch.Tensor], folder: Path, *, write: bool) -> None:
    """Write the files that `from_pretrained` reads, gathering one file's worth at a time."""
    from safetensors.torch import save_file

    files: list[list[str]] = [[]]
    for name, tensor in tensors.items():
        if files[-1] and sum(tensors[n].nbytes for n in files[-1]) + tensor.nbytes > FILE_BYTES:
            files.append([])
        files[-1].append(name)

    places: dict[str, str] = {}
    for number, names in enumerate(files, start=1):
        part = f"-{number:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        gathered = {name: whole(tensors[name]) for name in names}
        places |= dict.fromkeys(names, f"model{part}.safetensors")
        if write:
            save_file(gathered, folder / places[names[0]], metadata={"format": "pt"})
    if write and len(files) > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
