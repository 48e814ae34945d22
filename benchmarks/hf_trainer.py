"""The baseline of llm.py, in a process of its own: MODEL DATA BATCH STEPS RECOMPUTE."""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model


def main(name: str, data: str, batch: str, steps: str, recompute: str) -> None:
    on_gpu = os.environ.get("LADDER_DEVICE") == "cuda"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [json.loads(line)["text"] for line in Path(data).read_text().splitlines()]
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model = get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    )
    marks = []

    class Timed(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            real = inputs["attention_mask"].sum().item()
            loss = super().training_step(model, inputs, *rest)
            if on_gpu:
                torch.cuda.synchronize()
            marks.append((time.perf_counter(), real))
            return loss

    with tempfile.TemporaryDirectory() as out:
        settings = transformers.TrainingArguments(
            out,
            max_steps=int(steps),
            per_device_train_batch_size=int(batch),
            gradient_checkpointing=recompute == "1",
            use_cpu=not on_gpu,
            bf16=on_gpu,
            report_to=[],
        )
        pad = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        Timed(model, settings, pad, [tokenizer(text) for text in texts]).train()
    rate = sum(tokens for _, tokens in marks[1:]) / (marks[-1][0] - marks[0][0])
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if on_gpu:
        memory = torch.cuda.max_memory_allocated() / 2**20
    print("\n" + json.dumps({"rate": rate, "memory": memory}))


if __name__ == "__main__":
    main(*sys.argv[1:])
