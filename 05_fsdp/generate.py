"""Complete a prompt with a run's model, before and after tuning.

python 05_fsdp/generate.py runs/smollm2 --prompt "def is_prime(n):"
"""

import argparse
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import common
from common.workloads.llm.model import LanguageModel


@common.program
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a finished llm run")
    parser.add_argument("--prompt", default="def is_prime(n):")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    args = parser.parse_args()

    tuned = args.run / "model"
    if not (tuned / "tokenizer_config.json").is_file():
        raise common.BadInput(f"{args.run} is not a finished llm run: {tuned} holds no model")
    if not args.prompt or args.max_new_tokens < 1:
        parser.error("give a prompt, and ask for one token or more")
    # The run may have been on other hardware than this.
    cfg = common.read_settings(
        ["--config", str(args.run / "config.yaml"), "--device", "auto"], sharded=True
    )
    here = common.read_settings([])
    device = common.find_world(here).device
    cfg.precision = here.precision
    tokenizer = AutoTokenizer.from_pretrained(tuned)
    inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(device)

    def show(title: str, model: Any) -> None:
        tokens = (
            model.to(device)
            .eval()
            .generate(
                **inputs,
                max_new_tokens=args.max_new_tokens,
                do_sample=False,  # always the likeliest token, so any difference is the tuning's
                pad_token_id=tokenizer.eos_token_id,
            )
        )
        print(f"\n--- {title} ---\n{tokenizer.decode(tokens[0], skip_special_tokens=True)}")

    model = LanguageModel(cfg.model).untuned(cfg)
    show("before", model)
    if cfg.lora_rank:  # an adapter is a few MB, laid over the weights that it was trained on
        show("after", PeftModel.from_pretrained(model, tuned))
    else:
        del model
        show("after", AutoModelForCausalLM.from_pretrained(tuned, dtype=cfg.compute_dtype))


if __name__ == "__main__":
    main()
