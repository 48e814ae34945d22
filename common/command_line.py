"""Reading the settings. Flags win over --config, which wins over the defaults."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from configparser import ConfigParser
from dataclasses import Field
from pathlib import Path
from typing import Any, NoReturn

from common.errors import BadInput, suggest
from common.runtime.config_file import read_config
from common.runtime.console import say
from common.settings import FLAGS, Settings


def read_settings(
    argv: Sequence[str] | None = None, *, workload: str = "images", sharded: bool = False
) -> Settings:
    """Read the command line. `workload` is the script's default; `sharded` admits FSDP's flags."""
    specs = FLAGS
    given = {"workload": (workload, "")}
    if device := os.environ.get("LADDER_DEVICE"):
        given["device"] = (device, "LADDER_DEVICE")
    flags = _parse_flags(argv)
    if "config" in flags:
        path = Path(flags.pop("config"))
        in_file = {}
        for name, entry in read_config(path).items():
            if name not in specs:
                hint = suggest(name, list(specs))
                raise BadInput(f"{entry.where}: unknown setting {entry.key!r}. {hint}")
            if entry.text is not None:
                in_file[name] = entry.text
        _check_still_meant(in_file, flags, path, sharded=sharded)
        if "epochs" in flags:
            in_file.pop("steps", None)
        given |= {name: (text, f"{name} in {path}") for name, text in in_file.items()}
    given |= {name: (str(text), _dashed(name)) for name, text in flags.items()}

    cfg = Settings(**{name: _convert(specs[name], *pair) for name, pair in given.items()})
    cfg.given = frozenset(name for name, (_, source) in given.items() if source)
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
    for spec in FLAGS.values():
        name, text = _dashed(spec.name), spec.metadata["help"]
        if spec.type is bool:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
        else:
            kind = "TEXT" if spec.type is str else "N"
            parser.add_argument(name, metavar="|".join(spec.metadata["choices"]) or kind, help=text)
    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        known = [_dashed(spec.name) for spec in FLAGS.values()]
        raise BadInput(f"unknown argument {unknown[0]}. {suggest(unknown[0], known)}")
    return vars(flags)


def _convert(spec: Field[Any], text: str, source: str) -> Any:
    choices, least = spec.metadata["choices"], spec.metadata["least"]
    if spec.type is bool:
        if text.lower() not in ConfigParser.BOOLEAN_STATES:
            raise BadInput(f"{source} must be true or false, not {text!r}")
        return ConfigParser.BOOLEAN_STATES[text.lower()]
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
