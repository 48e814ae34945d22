"""The baseline of long_rows.py, in a process of its own: MODEL DATA LENGTH BATCH STEPS PACKING."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig


def main(name: str, data: str, length: str, batch: str, steps: str, packing: str) -> None:
    records = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    marks = []

    class Timed(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            targets = (inputs["labels"][:, 1:] != -100).sum().item()
            loss = super().training_step(model, inputs, *rest)
            marks.append((time.perf_counter(), targets))
            return loss

    with tempfile.TemporaryDirectory() as out:
        settings = trl.SFTConfig(
            out,
            max_steps=int(steps),
            max_length=int(length),
            per_device_train_batch_size=int(batch),
            packing=packing == "1",
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
        Timed(model, settings, train_dataset=records, peft_config=lora).train()
    rate = sum(targets for _, targets in marks[1:]) / (marks[-1][0] - marks[0][0])
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print("\n" + json.dumps({"rate": rate, "memory": memory}))


if __name__ == "__main__":
    main(*sys.argv[1:])
