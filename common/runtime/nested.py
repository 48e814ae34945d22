"""Walking a batch or a state dict: tensors inside dicts, lists, tuples and dataclasses."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch


def map_leaves(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """A copy in which each leaf is `function(leaf, path)`. A path looks like ".state.0.step"."""

    def below(key: object, item: Any) -> Any:
        return map_leaves(function, item, f"{path}.{key}")

    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)  # this keeps its class and its attributes
        for key, item in value.items():
            mapping[key] = below(key, item)
        return mapping
    if hasattr(value, "to"):  # a tensor, or something that knows how to move its own tensors
        return function(value, path)
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(below(key, item) for key, item in enumerate(value))
    if type(value) in (list, tuple):
        return type(value)(below(key, item) for key, item in enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for name in (spec.name for spec in fields(value)):
            object.__setattr__(instance, name, below(name, getattr(value, name)))  # even if frozen
        return instance
    return function(value, path)


def named_tensors(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    leaves: dict[str, Any] = {}
    map_leaves(lambda leaf, name: leaves.setdefault(name, leaf), value, path)
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def tensors_in(value: Any) -> list[torch.Tensor]:
    return list(named_tensors(value).values())
