"""The whole Megatron path, on Hindi, whose vowels are marks and not letters."""

import json
import random
import re
import unicodedata

import numpy as np
import pytest

from engines import here, job, run
from helpers import distance, write_records

pytestmark = pytest.mark.appendix

WORDS = [
    ["लड़का", "किसान", "शिक्षक", "डाकिया", "राजा", "कवि"],
    ["आज", "सुबह", "रोज़", "धीरे-धीरे", "अक्सर"],
    ["गाँव में", "घर पर", "बाज़ार में", "नदी के पास"],
    ["किताब पढ़ता", "पानी पीता", "गाना गाता", "चिट्ठी लिखता", "रोटी खाता"],
]
SMALL = ["--hidden", 64, "--seq-len", 32, "--steps", 40, "--batch-size", 8, "--micro-batch-size", 2]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("hindi"), random.Random(0)

    def document():
        return " ".join(" ".join(map(rng.choice, WORDS)) + " है।" for _ in range(4))

    good = list(dict.fromkeys(document() for _ in range(300)))
    copies = [good[0], good[1].replace("।", "!"), "\u200b" + unicodedata.normalize("NFD", good[2])]
    junk = ["हाँ", "1234567890 " * 5, good[3] + "\ufffd"]
    source = write_records(folder / "text.jsonl", [{"text": t} for t in good + copies + junk])
    flags = ["--data", source, "--out", folder / "ready", "--vocab-size", 500]
    return folder / "ready", here("megatron", *flags, script="prepare.py"), good


def test_text_is_cleaned_and_comes_back_from_the_indexed_dataset(prepared):
    from tokenizers import Tokenizer

    folder, output, good = prepared
    assert all(f in output for f in ("3 duplicates", "1 too short", "2 garbled")), output
    tokenizer, texts = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for split in "train", "val":
        tokens = np.fromfile(folder / f"{split}.bin", np.uint16).tolist()
        texts += tokenizer.decode(tokens, skip_special_tokens=False).split("<|endoftext|>")[:-1]
    assert sorted(texts) == sorted(unicodedata.normalize("NFC", text) for text in good)
    ours, gpt2 = map(float, re.findall(r" \d+ +([\d.]+) +[\d.]+\n", output))
    assert ours < 1.5 and gpt2 > 5, output


@pytest.mark.job_file("appendix/megatron/train.sbatch")
def test_two_ranks_follow_one_resume_learn_and_sample(prepared, cluster, tmp_path):
    flags = ["--data", prepared[0], *SMALL]
    one = run("megatron", tmp_path / "one", *flags, "--tensor-parallel", 1)
    run("megatron", tmp_path / "two", *flags, "--tensor-parallel", 1, "--stop-after", 4, ranks=2)
    (tmp_path / "warned").touch()  # as a job file passes on the warning of a time limit
    run("megatron", tmp_path / "two", *flags, ranks=2, env={"LADDER_JOB_DIR": tmp_path})
    assert (tmp_path / "unfinished").read_text() == str(tmp_path / "two")
    two = job(cluster, "megatron", tmp_path / "two", *flags, size=[])
    assert "Resuming at step 5" in two.output
    assert (two.summary["world_size"], two.summary["tensor_parallel"]) == (2, 2)
    print(f"distance {distance(one, two):.1e}")
    assert distance(one, two) < 1e-4
    assert two.summary["val_loss"] < two.values("loss")[0] / 2

    prompt = ["--prompt", "किसान", "--temperature", 0, "--max-new-tokens", 6]
    said = here("megatron", two.out, *prompt, script="sample.py").splitlines()[-1].split()
    assert said[0] == "किसान" and said[1] in [unicodedata.normalize("NFC", w) for w in WORDS[1]]


COUNT = """
import json, sys, torch, common
from torch.utils.flop_counter import FlopCounterMode
sys.path.insert(0, "appendix/megatron")
import gpt
world = common.find_world(common.read_settings([]), distributed=True)
model = gpt.build(gpt.Shape(2, 64, 4, 32, 512), world, 1, 1)
with FlopCounterMode(display=False) as counter:
    gpt.forward(model, torch.zeros(8, 32, dtype=torch.long)).sum().backward()
print(json.dumps([sum(w.numel() for w in model.parameters()), 40 * counter.get_total_flops()]))
"""


def test_the_estimate_is_what_torch_counts(prepared, tmp_path):
    (tmp_path / "count.py").write_text(COUNT)
    weights, flops = json.loads(here("megatron", script=tmp_path / "count.py").splitlines()[-1])
    output = here("megatron", "--data", prepared[0], *SMALL, "--estimate")
    assert f"{weights:,} weights" in output and f"{flops:.2e} FLOP" in output
