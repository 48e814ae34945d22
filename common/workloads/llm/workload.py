"""The `llm` workload: teach a language model to predict the next token."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from common.errors import BadInput
from common.runtime.console import say
from common.sampling import Pick
from common.workload import Batch, Workload
from common.workloads.llm.cross_entropy import summed_cross_entropy
from common.workloads.llm.model import TOY_LLAMA, LanguageModel
from common.workloads.llm.packing import IGNORED
from common.workloads.llm.tokens import open_tokens
from common.workloads.workers import in_workers


class LLM(Workload):
    defaults: ClassVar[dict[str, Any]] = {
        "data": "stdlib",
        "model": TOY_LLAMA,
        "steps": 200,
        "batch_size": 16,
        "seq_len": 256,
        "workers": 0,  # a row is a few slices of a mapped file
    }

    def prepare(self) -> None:
        cfg = self.cfg
        if cfg.loader in ("memory", "dali"):
            raise BadInput(f"--loader {cfg.loader} reads images. For text, leave it out.")
        self.source = LanguageModel(cfg.model)
        self.source.check_length(cfg.seq_len)
        self.pretrained = self.source.folder is not None
        if cfg.lr < 0:
            cfg.lr = self._default_learning_rate()
        self.tokens = open_tokens(cfg.data, self.source.tokenizer, cfg.seq_len)
        cfg.data, cfg.model = self.tokens.name, self.source.name
        self.train_size, self.val_size = (len(self.tokens.rows[s]) for s in ("train", "val"))
        self.identity = {
            "model": self.source.fingerprint(),
            "seq_len": cfg.seq_len,
            "lora_rank": cfg.lora_rank,
            "data": self.tokens.fingerprint,
        }
        say(self.tokens.describe())

    def _default_learning_rate(self) -> float:
        """Weights that are already good need small steps."""
        if not self.pretrained:
            return 3e-3
        return 3e-4 if self.cfg.lora_rank else 2e-5

    def load(self, split: str, picks: Iterable[Pick]) -> Iterator[Batch]:
        rows = self.tokens.rows[split]
        for batch in in_workers(lambda pick: rows.read(pick.indices), picks, self.cfg, self.world):
            yield {name: self.world.put(tensor) for name, tensor in batch.items()}

    def count(self, indices: np.ndarray) -> int:
        return self.tokens.rows["train"].count_targets(indices)

    def build(self) -> nn.Module:
        return self.source.build(self.cfg)

    def fill(self, model: nn.Module) -> None:
        self.source.fill(model, self.cfg, self.world.device)

    def reloaded_weights(self, model: nn.Module) -> set[str]:
        if not (self.pretrained and self.cfg.lora_rank):
            return set()
        return {name for name, weight in model.named_parameters() if not weight.requires_grad}

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return next_token_loss(model, batch, self.cfg.weight_dtype)

    def scores(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        targets = (batch["targets"] != IGNORED).sum()
        return torch.stack([self.loss(model, batch).double(), targets.double()])

    def export(self, model: nn.Module, folder: Path) -> None:
        self.source.export(model, self.cfg, folder, write=self.world.rank == 0)

    def facts(self) -> dict[str, Any]:
        return self.tokens.facts()


def next_token_loss(model: nn.Module, batch: Batch, dtype: torch.dtype) -> torch.Tensor:
    # A row holds several records, and a token may look back only within its own. Given just
    # the positions, transformers would work this mask out too, but stall the GPU to do so.
    # Any mask costs the flash kernel: attention runs on the memory-efficient one.
    record = (batch["positions"] == 0).cumsum(dim=1)
    visible = (record[:, :, None] == record[:, None, :]).tril()
    logits = model(
        input_ids=batch["inputs"],
        position_ids=batch["positions"],
        attention_mask=visible[:, None],
        use_cache=False,
    ).logits
    return summed_cross_entropy(logits, batch["targets"], dtype)
