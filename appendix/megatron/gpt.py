"""The GPT, from megatron-core's parts, and its checkpoints, which load at any parallel size."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing import optimizer as sharding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

import common


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    seq_len: int
    vocabulary: int  # padded to a multiple of 128, so that it divides among the ranks

    @property
    def weights(self) -> int:
        """A layer has 12 hidden^2 in matrices, and 13 hidden in biases and norms."""
        rows = self.layers * (12 * self.hidden + 13) + self.vocabulary + self.seq_len + 2
        return rows * self.hidden

    @property
    def flops_per_token(self) -> int:
        """A weight costs 2 operations in the forward pass and 4 in the backward pass.

        Attention's two products cost as much as 2 * seq_len * hidden more weights per layer.
        """
        each_layer = 12 * self.hidden + 2 * self.seq_len
        return 6 * self.hidden * (self.layers * each_layer + self.vocabulary)


def build(shape: Shape, world: common.World, parts: int, seed: int) -> Any:
    """Join the other ranks, and build this one's part of the model."""
    if world.size % parts or shape.heads % parts or 128 % parts or shape.hidden % shape.heads:
        raise common.BadInput(
            f"--tensor-parallel {parts} must be a power of 2 that divides the {world.size} rank(s) "
            f"and the {shape.heads} heads, and --heads must divide --hidden {shape.hidden}"
        )
    backend = "cpu:gloo,cuda:nccl" if world.gpu else "gloo"
    dist.init_process_group(backend, timeout=world.timeout)
    parallel_state.initialize_model_parallel(parts)
    if world.gpu:
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
    else:
        import cpu_shim  # noqa: F401

    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        tensor_model_parallel_size=parts,
        use_cpu_initialization=True,  # each weight is drawn whole, so `parts` does not change it
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )
    # The "local" layers are plain PyTorch. For speed, Transformer Engine's take their place.
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        shape.vocabulary,
        shape.seq_len,
        share_embeddings_and_output_weights=True,
    )
    return model.to(world.device)


def forward(model: Any, tokens: torch.Tensor, **options: Any) -> torch.Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    causal_mask = positions[None, None, :, None] < positions  # True where a token may not look
    return model(tokens, positions.expand_as(tokens), causal_mask, **options)


def _sharded_state(model: Any, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    """Each tensor, with its place in the whole."""
    copies = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": model.sharded_state_dict(metadata={"dp_cp_group": copies})}
    if optimizer:
        places = sharding.get_param_id_to_sharded_param_map(state["model"], model.parameters())
        state["optimizer"] = optimizer.state_dict()
        sharding.optim_state_to_sharding_state(state["optimizer"], places, exclude_keys=("step",))
    return state


def checkpoints(run: Path) -> list[Path]:
    return sorted(run.glob("checkpoints/step-*"))


def save(run: Path, step: int, model: Any, optimizer: torch.optim.Optimizer) -> None:
    partial = run / "checkpoints" / ".partial"
    if dist.get_rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    dist.barrier()
    dist_checkpointing.save(_sharded_state(model, optimizer), str(partial))
    if dist.get_rank() == 0:
        partial.rename(partial.with_name(f"step-{step:08d}"))
        for old in checkpoints(run)[:-2]:
            shutil.rmtree(old)


def load(run: Path, model: Any, optimizer: torch.optim.Optimizer | None = None) -> int:
    """The step of the newest checkpoint, or 0 if there is none."""
    if not (found := checkpoints(run)):
        return 0
    step = int(found[-1].name.removeprefix("step-"))
    if optimizer:  # loading only fills tensors that exist, so Adam's are made first
        for weight in model.parameters():
            optimizer.state[weight] = {
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
    state = dist_checkpointing.load(_sharded_state(model, optimizer), str(found[-1]))
    model.load_state_dict(state["model"])
    if optimizer:
        for slots in state["optimizer"]["state"].values():
            slots["step"] = torch.tensor(float(step))
        optimizer.load_state_dict(state["optimizer"])
    return step
