"""Second opinions from transformers and PEFT alone, with none of the book's code."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load_tuned(run, dtype=torch.float32):
    adapter = run / "model" / "adapter_config.json"
    if not adapter.exists():
        return AutoModelForCausalLM.from_pretrained(run / "model", dtype=dtype)
    from peft import PeftModel

    base = json.loads(adapter.read_text())["base_model_name_or_path"]
    return PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base, dtype=dtype), run / "model"
    )


@torch.no_grad()
def held_out_loss(model, tokenizer_folder, path, seq_len=4096):
    """Record by record, with no packing and no mask; a long one in windows."""
    tokenizer, total, count = AutoTokenizer.from_pretrained(tokenizer_folder), 0.0, 0
    for record in map(json.loads, path.read_text().splitlines()):
        ids = torch.tensor([[*tokenizer.encode("".join(record.values())), tokenizer.eos_token_id]])
        labels = ids.clone()
        if "prompt" in record:
            labels[:, : len(tokenizer.encode(record["prompt"]))] = -100
        for start in range(0, ids.shape[1] - 1, seq_len):
            window = slice(start, start + seq_len + 1)
            targets = (labels[:, window][:, 1:] != -100).sum().item()
            total += model(ids[:, window], labels=labels[:, window]).loss.item() * targets
            count += targets
    return total / count


@torch.no_grad()
def held_out_chat_loss(folder, path):
    """For conversations of one question and one answer, which ends at EOS."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, local_files_only=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    total, count = 0.0, 0
    for record in map(json.loads, path.read_text().splitlines()):
        messages = record["messages"]
        whole = tokenizer.apply_chat_template(messages, return_dict=False)
        prompt = tokenizer.apply_chat_template(
            messages[:-1], add_generation_prompt=True, return_dict=False
        )
        ids = torch.tensor([whole[: whole.index(tokenizer.eos_token_id, len(prompt)) + 1]])
        labels = ids.clone()
        labels[:, : len(prompt)] = -100
        targets = ids.shape[1] - len(prompt)
        total += model(ids, labels=labels).loss.item() * targets
        count += targets
    return total / count
