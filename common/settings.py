"""Every setting of a run. Flags win over --config, which wins over the defaults here."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn

import torch

from common.errors import BadInput
from common.runtime.config_file import read_config, suggest
from common.runtime.console import say

DTYPES = dict(fp64=torch.float64, fp32=torch.float32, bf16=torch.bfloat16, fp16=torch.float16)  # noqa: C408


def flag(default: Any, help: str, *, least: float = 0, choices: Sequence[str] = ()) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "choices": choices})


@dataclass
class Settings:
    """A default that is empty, or below the flag's least value, is for the workload to choose."""

    workload: str = flag("images", "images, llm, or a .py file that defines a Workload")
    data: str = flag("", "a built-in name, a file, a folder or a hub dataset id")
    model: str = flag("", "images: a torchvision name; llm: a hub id or a folder")
    out: str = flag("", "the run folder; one with a checkpoint is resumed")

    epochs: int = flag(0, "length of the schedule, in passes over the data", least=1)
    steps: int = flag(0, "length of the schedule, in steps; wins over --epochs", least=1)
    stop_after: int = flag(0, "save and stop at this step, leaving the schedule as it is", least=1)
    batch_size: int = flag(0, "samples in a step, over all ranks together", least=1)
    micro_batch_size: int = flag(0, "samples in a forward pass (default: one pass a rank)", least=1)
    lr: float = flag(-1.0, "peak learning rate")
    seed: int = flag(0, "decides the first weights, the order of samples and all other chance")

    precision: str = flag("auto", "fp64 is for proofs", choices=("auto", *DTYPES))
    device: str = flag("auto", "default from LADDER_DEVICE", choices=("auto", "cpu", "cuda"))
    loader: str = flag("auto", "what reads batches", choices=("auto", "memory", "torch", "dali"))
    workers: int = flag(-1, "loader processes or threads a rank (default: from its cores)")
    image_size: int = flag(32, "images: side of the square that the model sees", least=8)
    seq_len: int = flag(0, "llm: tokens in a row", least=2)
    lora_rank: int = flag(0, "llm: rank of the LoRA adapters; 0 trains all weights")

    compile: bool = flag(False, "torch.compile the model")
    activation_checkpointing: bool = flag(
        False, "recompute activations in backward, to save memory"
    )
    cpu_offload: bool = flag(False, "chapter 05: keep weights and optimizer state in host memory")
    shard_size: int = flag(0, "chapter 05: ranks that share one copy (default: all)", least=1)

    profile: bool = flag(False, "trace a few steps into trace/, and time the communication")
    tensorboard: bool = flag(False, "log the metrics into tensorboard/ as well")
    log_every: int = flag(10, "steps between lines of metrics", least=1)
    eval_every: int = flag(0, "steps between evaluations (default: an epoch)", least=1)
    checkpoint_every: int = flag(0, "steps between checkpoints, besides those by time", least=1)
    checkpoint_minutes: float = flag(5.0, "minutes between checkpoints", least=0.001)
    timeout: float = flag(600.0, "longest wait for another rank, in seconds", least=1)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type of the forward pass's arithmetic."""
        return DTYPES[self.precision]

    @property
    def weight_dtype(self) -> torch.dtype:
        """The type of trained weights. A 16-bit weight would round most updates away."""
        return torch.promote_types(self.compute_dtype, torch.float32)

    @property
    def mixed_precision(self) -> bool:
        return self.compute_dtype != self.weight_dtype

    def as_config(self) -> dict[str, Any]:
        """What config.yaml holds: enough to do the same run again, elsewhere."""
        values = {spec.name: (spec, getattr(self, spec.name)) for spec in fields(self)}
        return {
            name: value if spec.type in (str, bool) or value >= spec.metadata["least"] else None
            for name, (spec, value) in values.items()
            if name not in ("out", "stop_after")
        }


def read_settings(
    argv: Sequence[str] | None = None, *, workload: str = "images", sharded: bool = False
) -> Settings:
    """Read the command line. `workload` is the script's default; `sharded` admits FSDP's flags."""
    specs = {spec.name: spec for spec in fields(Settings)}
    given = {"workload": (workload, "")}
    if device := os.environ.get("LADDER_DEVICE"):
        given["device"] = (device, "LADDER_DEVICE")
    flags = _parse_flags(argv)
    if "config" in flags:
        path = Path(flags.pop("config"))
        in_file = read_config(path, list(specs))
        _check_still_meant(in_file, flags, path, sharded=sharded)
        if "epochs" in flags:
            in_file.pop("steps", None)
        given |= {name: (text, f"{name} in {path}") for name, text in in_file.items()}
    given |= {name: (str(text), _dashed(name)) for name, text in flags.items()}

    cfg = Settings(**{name: _convert(specs[name], *pair) for name, pair in given.items()})
    if not sharded and (cfg.cpu_offload or cfg.shard_size):
        raise BadInput("--cpu-offload and --shard-size need FSDP: use 05_fsdp/train.py")
    return cfg


def _check_still_meant(
    in_file: dict[str, str], flags: dict[str, Any], path: Path, *, sharded: bool
) -> None:
    """A run's config.yaml also tells of the machine and the chapter that it ran on."""
    chosen = "device" in flags or os.environ.get("LADDER_DEVICE") == "cpu"
    if in_file.get("device") == "cpu" and os.environ.get("SLURM_JOB_GPUS") and not chosen:
        raise BadInput(
            f"{path} says device: cpu, but this job holds GPUs. Pass --device cuda --precision "
            "auto, or --device cpu if you mean it."
        )
    if not sharded:
        for name in "cpu_offload", "shard_size":
            if in_file.pop(name, "false") != "false":
                say(f"Only chapter 05 shards: leaving out {name} from {path}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. --help lists the flags.")


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_flags(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = _Parser(
        description=sys.modules["__main__"].__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE.yaml", help="the same names; flags win")
    for spec in fields(Settings):
        name, text = _dashed(spec.name), spec.metadata["help"]
        if spec.type is bool:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
        else:
            kind = "TEXT" if spec.type is str else "N"
            parser.add_argument(name, metavar="|".join(spec.metadata["choices"]) or kind, help=text)
    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        known = [_dashed(spec.name) for spec in fields(Settings)]
        raise BadInput(f"unknown argument {unknown[0]}. {suggest(unknown[0], known)}")
    return vars(flags)


def _convert(spec: Field[Any], text: str, source: str) -> Any:
    choices, least = spec.metadata["choices"], spec.metadata["least"]
    if spec.type is bool:
        if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise BadInput(f"{source} must be true or false, not {text!r}")
        return text.lower() in ("true", "yes", "on", "1")
    if spec.type is str:
        if choices and text not in choices:
            raise BadInput(f"{source} must be one of {', '.join(choices)}, not {text!r}")
        return text
    try:
        number = int(text) if spec.type is int else float(text)
    except ValueError:
        number = math.nan
    if not least <= number < (2**62 if spec.type is int else math.inf):
        kind = "a whole number" if spec.type is int else "a number"
        raise BadInput(f"{source} must be {kind} from {least} up, not {text!r}")
    return number
