"""Download, generate, check or tokenize all that a job needs, its model included.

Give it the job's own flags, since tokens depend on --model and --seq-len:

  ladder data cifar10
  ladder data ~/pictures --image-size 224
  ladder data answers.jsonl --model HuggingFaceTB/SmolLM2-135M --seq-len 512
  ladder data --config 05_fsdp/codellama-7b.yaml
  ladder data pseudo --num-images 10000     (see: ladder data pseudo --help)
"""

import argparse
from itertools import islice
from pathlib import Path

import common
from common.runtime.listing import visible_files
from common.workloads import workload_class
from common.workloads.images import pictures
from common.workloads.llm.model import TOY_LLAMA
from common.workloads.splitting import VAL_NAMES
from ladder import pseudo


def guess_workload(data: str) -> str:
    if data in ("shapes", "cifar10", "cifar100", "pseudo"):
        return "images"
    folder = Path(data).expanduser()
    if not folder.is_dir():
        return "llm"
    if not (folder / "train").is_dir() and any(
        path.stem.lower() in ("train", *VAL_NAMES) and path.is_file() for path in folder.iterdir()
    ):
        return "llm"
    some = [path.suffix.lower() for path in islice(visible_files(folder), 1000)]
    return "images" if 3 * sum(s in pictures.SUFFIXES for s in some) >= len(some) else "llm"


def read_job(flags: list[str]) -> common.Settings:
    """The settings of any chapter's job. Their default workloads differ, so the flags must tell."""
    cfg = common.read_settings(flags, workload="", sharded=True)
    if not cfg.workload:
        is_language_model = cfg.model == TOY_LLAMA or (
            "/" in cfg.model and not cfg.model.startswith("timm/")
        )
        for_text = cfg.seq_len or cfg.lora_rank or cfg.columns or is_language_model
        cfg.workload = "llm" if for_text else guess_workload(cfg.data or "shapes")
    return cfg


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    if argv[:1] == ["pseudo"]:
        return pseudo.main(parser, argv[1:])
    parser.usage = "ladder data [NAME|PATH] [flags of train.py]"
    if not argv or {"-h", "--help"} & set(argv):
        parser.print_help()
        return 0 if argv else 2
    if not argv[0].startswith("-"):
        argv = [f"--data={argv[0]}", *argv[1:]]

    @common.program
    def prepare() -> None:
        cfg = read_job(argv)
        workload_class(cfg.workload)(cfg, common.World())
        print(f"Ready: --workload {cfg.workload} --data {cfg.data}")

    prepare()
    return 0
