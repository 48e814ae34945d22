"""A short number for a tensor, a sample or a batch. Equal contents give equal numbers."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.distributed.tensor import DTensor


def digest(thing: Any, depth: int = 5) -> int:
    if isinstance(thing, DTensor):
        thing = thing.to_local()
    if isinstance(thing, torch.Tensor):
        if thing.is_meta or thing.is_nested or thing.layout != torch.strided:
            return 0
        flat = thing.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(flat.view(torch.uint8).numpy().data)
    if isinstance(thing, np.ndarray | np.generic | Image.Image):
        return zlib.crc32(thing.tobytes())
    if isinstance(thing, str | bytes | int | float):
        return zlib.crc32(ascii(thing).encode())
    if isinstance(thing, Mapping):
        thing = list(thing.values())
    if not isinstance(thing, list | tuple):
        thing = list(getattr(thing, "__dict__", {}).values())
    return digest(str([digest(part, depth - 1) for part in thing])) if depth else 0
