"""A causal language model from transformers: built, filled and exported, in full or with LoRA."""

import copy
import shutil
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.errors import BadInput, require
from common.runtime.files import digest, sampled_sha256
from common.runtime.shards import full_tensor, stored_buffers
from common.settings import Settings
from common.workloads.llm import hub, weights

TOY_LLAMA = "toy-llama"


class LanguageModel:
    def __init__(self, name: str) -> None:
        require("transformers", "--workload llm")
        from transformers import AutoConfig, AutoTokenizer

        from common.workloads.llm import toy_llama

        self.folder = None if name == TOY_LLAMA else hub.find_model(name)
        self.name = str(self.folder) if self.folder and Path(name).is_dir() else name
        if self.folder is None:
            self.config, self.tokenizer = toy_llama.config(), toy_llama.tokenizer()
            return
        try:
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise BadInput(
                f"cannot read --model {name}: {str(error).splitlines()[0]} (Only architectures "
                "built into transformers are supported: a model's own code is never run.)"
            ) from None

    def fingerprint(self) -> str:
        if self.folder is None:
            return TOY_LLAMA
        files = [self.folder / "config.json", *hub.weight_files(self.folder)]
        return digest(sampled_sha256(path) for path in files)

    def check_length(self, seq_len: int) -> None:
        # The packing mask replaces the model's own, so it must not reach past a sliding window.
        names = ("max_position_embeddings", "sliding_window")
        longest = min(getattr(self.config, name, None) or seq_len for name in names)
        if seq_len > longest:
            raise BadInput(f"{self.name} attends over {longest} tokens: lower --seq-len to that")

    def build(self, cfg: Settings) -> nn.Module:
        with weights.weights_on_meta() if self.folder else nullcontext():
            return build_model(self.config, cfg)

    def untuned(self, cfg: Settings) -> Any:
        """The model that a run started from, whole and without adapters."""
        from transformers import AutoModelForCausalLM

        if self.folder:
            return AutoModelForCausalLM.from_pretrained(self.folder, dtype=cfg.compute_dtype)
        torch.manual_seed(cfg.seed)
        return _base(self.config).to(cfg.compute_dtype)

    def fill(self, model: Any, cfg: Settings, device: torch.device) -> None:
        if self.folder is None:
            if not cfg.cpu_offload:
                model.to(device)
            return
        stored = weights.StoredWeights(self.folder, model.base_model_prefix)

        def read(name: str, shape: torch.Size) -> torch.Tensor:
            if ".lora_" in name:
                return _first_lora_weight(name, shape, cfg.seed)
            return stored.read(_name_without_lora(name), shape)

        weights.allocate(model, torch.device("cpu") if cfg.cpu_offload else device, device)
        weights.stream_in(model, read)

    def export(self, model: Any, cfg: Settings, folder: Path, *, write: bool) -> None:
        """A model, or a LoRA adapter, that stock `from_pretrained` loads."""
        state = model.state_dict()
        trained = {n: state[n] for n, weight in model.named_parameters() if weight.requires_grad}
        if not cfg.lora_rank:
            self._save_base(trained | stored_buffers(model), folder, write=write)
            return
        base = self.name
        if self.folder is None:  # no file holds the toy's random weights, so they go along
            frozen = {
                _name_without_lora(n): tensor for n, tensor in state.items() if n not in trained
            }
            self._save_base(frozen, folder / "base", write=write)
            base = str(Path(cfg.out, "model", "base").resolve())
        adapter = {name: full_tensor(tensor) for name, tensor in trained.items()}
        if write:
            model.peft_config["default"].base_model_name_or_path = base
            model.save_pretrained(folder, state_dict=adapter, save_embedding_layers=False)
            self.tokenizer.save_pretrained(folder)

    def _save_base(self, tensors: dict[str, torch.Tensor], folder: Path, *, write: bool) -> None:
        if write:
            self.config.dtype = next(iter(tensors.values())).dtype
            self.config.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            if self.folder and (stops := self.folder / "generation_config.json").is_file():
                shutil.copyfile(stops, folder / stops.name)
        weights.save_safetensors(tensors, folder, write=write)


def build_model(config: Any, cfg: Settings) -> nn.Module:
    model = _base(config)
    if cfg.lora_rank:
        model = _add_lora(model, cfg.lora_rank)
    # Frozen weights take no updates to round away, so they can be kept in 16 bits.
    for weight in model.parameters():
        weight.data = weight.to(cfg.weight_dtype if weight.requires_grad else cfg.compute_dtype)
    return model


def _base(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation="sdpa"
        )
    except ValueError as error:
        raise BadInput(f"cannot train this model: {str(error).splitlines()[0]}") from None


def _add_lora(model: nn.Module, rank: int) -> nn.Module:
    require("peft", "--lora-rank")
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    return get_peft_model(model, lora)


def _name_without_lora(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _first_lora_weight(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """B is zero, so tuning starts from the pretrained model. A is drawn whole, from the seed and
    its name: drawn shard by shard, it would depend on the number of ranks."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
