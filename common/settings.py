"""Every setting of a run, with its default. command_line.py reads them from flags and --config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def flag(
    default: Any,
    help: str,
    *,
    least: float = 0,
    most: float = math.inf,
    choices: Sequence[str] = (),
    fixed: bool = False,
) -> Any:
    """A setting that is `fixed` may not change when a run is resumed."""
    about = {"help": help, "least": least, "most": most, "choices": choices, "fixed": fixed}
    return field(default=default, metadata=about)


@dataclass(frozen=True)
class Reuse:
    """Why `ladder evaluate`, `export` or `predict` has opened a run's workload again."""

    summary: dict[str, Any]  # that run's summary.json
    # The data that is needed: none at all, the run's held-out split, or every sample of --data.
    data: Literal["none", "held-out", "all"]


@dataclass
class Settings:
    """A default that is empty, or below the flag's least value, is for the workload to choose."""

    workload: str = flag("images", "images, llm, or a .py file that defines a Workload")
    data: str = flag("", "a built-in name, a file, a folder or a hub dataset id")
    model: str = flag("", "images: a torchvision name; llm: a hub id or a folder", fixed=True)
    out: str = flag("", "the run folder; one with a checkpoint is resumed")

    epochs: int = flag(0, "length of the schedule, in passes over the data", least=1)
    steps: int = flag(0, "length of the schedule, in steps; wins over --epochs", least=1)
    stop_after: int = flag(0, "save and stop at this step, leaving the schedule as it is", least=1)
    batch_size: int = flag(0, "samples in a step, over all ranks together", least=1, fixed=True)
    micro_batch_size: int = flag(0, "samples in a forward pass (default: one pass a rank)", least=1)
    lr: float = flag(-1.0, "peak learning rate", fixed=True)
    seed: int = flag(
        0, "decides the first weights, the order of samples and all other chance", fixed=True
    )

    precision: str = flag("auto", "fp64 is for proofs", choices=("auto", *DTYPES))
    device: str = flag("auto", "default from LADDER_DEVICE", choices=("auto", "cpu", "cuda"))
    loader: str = flag("auto", "what reads batches", choices=("auto", "memory", "torch", "dali"))
    workers: int = flag(-1, "loader processes or threads a rank (default: from its cores)")
    image_size: int = flag(
        32, "images: side of the square that the model sees", least=8, fixed=True
    )
    seq_len: int = flag(0, "llm: tokens in a row", least=2, fixed=True)
    lora_rank: int = flag(0, "llm: rank of the LoRA adapters; 0 trains all weights", fixed=True)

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
    timeout: float = flag(600.0, "longest wait for another rank, in seconds", least=1, most=1e9)

    weight_decay: float = flag(-1.0, "of the optimizer", fixed=True)
    warmup: float = flag(
        -1.0, "the learning rate's rise: a share of the steps, or from 1 a number", fixed=True
    )
    schedule: str = flag(
        "", "the rate after its rise", choices=("linear", "cosine", "constant"), fixed=True
    )
    max_grad_norm: float = flag(
        -1.0, "clip the gradient to this length; 0 does not clip", fixed=True
    )
    keep_best: str = flag(
        "", "min:NAME or max:NAME: keep the weights that score best in best/", fixed=True
    )
    patience: int = flag(0, "finish after so many evaluations without a better score", least=1)
    init_from: str = flag(
        "", "a run folder, whose newest weights a new run starts from", fixed=True
    )
    wandb: bool = flag(False, "log the metrics to Weights & Biases as well")

    pretrained: bool = flag(
        False, "images: start from published weights, with a new head", fixed=True
    )
    augment: str = flag(
        "shift", "images: how to vary them", choices=("shift", "crop", "none"), fixed=True
    )
    labels: str = flag("", "images: a CSV file of file names and classes, for a flat folder")
    splits: str = flag(
        "", "images: the splits, as train=NAME,val=NAME; none if the folders are classes"
    )

    columns: str = flag("", "llm: the columns to use, as prompt=question,completion=answer")
    txt_records: str = flag(
        "auto",
        "llm: a record of a .txt file is each line, or the whole file",
        choices=("auto", "lines", "whole"),
    )
    lora_alpha: float = flag(
        0.0, "llm: LoRA's scale (default: twice the rank)", least=1e-9, fixed=True
    )
    lora_dropout: float = flag(0.0, "llm: dropout on the inputs of the LoRA adapters", fixed=True)
    lora_targets: str = flag(
        "", "llm: layers to adapt, with commas (default: all linear ones)", fixed=True
    )
    attention: str = flag(
        "auto", "llm: within each record, or by a mask", choices=("auto", "records", "mask")
    )

    reshard: bool = flag(True, "chapter 05: --no-reshard keeps the gathered weights for a step")
    share_gpu: bool = flag(False, "chapters 04 to 06: let two ranks rehearse on one GPU")
    corrected_data: bool = flag(False, "resume an older run whose data is now read differently")

    # These are not flags.
    given: frozenset[str] = field(default=frozenset(), compare=False)  # by a flag or by --config
    reuse: Reuse | None = None
    options: dict[str, Any] = field(default_factory=dict)  # see Workload.options

    def __getattr__(self, name: str) -> Any:
        """A workload's own option reads like any other setting: cfg.hidden."""
        options = vars(self).get("options", {})
        if name not in options:
            raise AttributeError(f"there is no setting {name}. Add yours to Workload.options")
        return options[name]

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
        config = {}
        for spec in FLAGS.values():
            value = getattr(self, spec.name)
            is_unset = spec.type in (int, float) and value < spec.metadata["least"]
            if spec.name not in ("out", "stop_after", "share_gpu"):
                config[spec.name] = None if is_unset else value
        return config | {name: getattr(self, name) for name in self.options}


FLAGS = {spec.name: spec for spec in fields(Settings) if spec.metadata}
