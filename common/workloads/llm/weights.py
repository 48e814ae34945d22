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
from common.runtime.shards import full_tensor, stored_buffers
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


def save_safetensors(tensors: dict[str, torch.Tensor], folder: Path, *, write: bool) -> None:
    """Write the files that `from_pretrained` reads, gathering one file's worth at a time."""
    from huggingface_hub import split_state_dict_into_shards_factory
    from safetensors.torch import save_file

    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,  # of the whole, so all ranks split alike
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        gathered = {name: full_tensor(tensors[name]) for name in names}
        if write:
            save_file(gathered, folder / file, metadata={"format": "pt"})
    if write and split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
