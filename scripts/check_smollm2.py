#!/usr/bin/env python3
"""Holds parity's fsdp2 and tp3 to transformers' loss on a real model, SmolLM2-135M-Instruct,
and the example trainer to the built-in engine.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download

from harness import ROOT
from reference_trainer import Settings, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
SETTINGS = Settings(steps=3, seq_len=64, global_batch=2, lr=1e-4)
TOLERANCE = 1e-3
TRAINER = ROOT / "scenarios/pytorch/trainer.py"

TEXT = """\
The ferry to the island ran twice a day, and Marit had kept its accounts for nineteen years. Every
evening she counted the tickets in the wheelhouse while her brother counted the coins on the quay.
Neither looked at the other's figure until both were written down. On most nights the two numbers
agreed, and they locked the cabin and walked home along the sea wall without speaking of it.

One October the totals began to differ. The gap was small at first, 3 crowns on a Monday and 12 by
the Friday, and her brother said that it was only the cold making his fingers clumsy. Marit did not
think so. Clumsy fingers, she said, would be wrong in both directions, and these were always short.
She took the old ledgers down from the shelf and went back through them, one crossing at a time,
until she found the last day on which everything had matched.

It was the day before the new timetable. Since then the morning boat had called at the lighthouse,
where the keeper's daughter came aboard with a bicycle and a crate of eggs for the café. She paid
for herself and for the bicycle, and the deckhand, who liked to be thorough, tore off a third ticket
for the crate. Nobody had stolen anything. Two careful people had followed two different rules, and
each had assumed that the other's rule was the same.

"So which of us was right?" her brother asked. Marit said that it hardly mattered, as long as they
chose. They settled that eggs would travel free, wrote the rule on a card, and pinned it above the
stove where the deckhand could not miss it. That night the numbers agreed again.

Winter came early. The harbour froze at its edges, the tourists stopped coming, and on some days the
only passengers were the postman and a doctor who slept through the whole crossing. There was little
enough to count, and her brother suggested that one of them might do it alone until the spring. She
thought about this for as long as it took the kettle to boil. Then she handed him the cash box, sat
down with her tickets, and turned her chair to face the window.
"""


def download() -> Path:
    """Fetches the files by name, since not every mirror can list a repository."""
    paths = [Path(hf_hub_download(MODEL, file)) for file in FILES]
    return paths[0].parent


def write_scenario(folder: Path, model: Path) -> Path:
    (folder / "text.txt").write_bytes(TEXT.encode())
    scenario = folder / "smollm2.toml"
    # A JSON string is also a TOML one, which takes care of backslashes and quotes in the path.
    scenario.write_text(
        f"""\
[model]
checkpoint = {json.dumps(str(model.resolve()), ensure_ascii=False)}

[data]
text = "text.txt"
seq_len = {SETTINGS.seq_len}
global_batch = {SETTINGS.global_batch}

[train]
steps = {SETTINGS.steps}
lr = {SETTINGS.lr}

[[pair]]
baseline = "fsdp2"
candidate = "tp3"
precision = "fp32"

[trainer.pytorch]
command = [
    {json.dumps(sys.executable)}, "-m", "torch.distributed.run", "--nproc-per-node={{ranks}}",
    "--master-port={{port}}", {json.dumps(str(TRAINER))}, "{{settings}}",
]

[[pair]]
baseline = "single"
candidate = {{ trainer = "pytorch", layout = "single" }}
precision = "fp32"
""",
        encoding="utf-8",
    )
    return scenario


def run_parity(binary: str, model: Path, device: str) -> list[dict[str, Any]]:
    """Runs the scenario and returns its pairs."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        scenario = write_scenario(folder, model)
        options = ["--out", str(folder / "out"), "--device", device, "--json"]
        done = subprocess.run(
            [binary, "run", str(scenario), *options], stdout=subprocess.PIPE, check=False
        )
    # 1 is a failed pair, whose losses are still worth showing.
    if done.returncode not in (0, 1):
        sys.exit(f"{binary} could not run the scenario: exit code {done.returncode}")
    pairs: list[dict[str, Any]] = json.loads(done.stdout)["pairs"]
    return pairs


def reference_loss(model: Path) -> list[float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor(tokenizer.encode(TEXT, add_special_tokens=False))
    return train(model, tokens, SETTINGS, torch.float32).loss


def failures(pair: dict[str, Any], expected: list[float]) -> list[str]:
    found = []
    for arm in (pair["baseline"], pair["candidate"]):
        # Non-finite losses are stored as strings.
        losses = [float(loss) for loss in arm["loss"]]
        if len(losses) != len(expected):
            found.append(f"{arm['layout']} ran {len(losses)} steps of {len(expected)}")
        for step, (loss, truth) in enumerate(zip(losses, expected, strict=False), start=1):
            gap = abs(loss - truth)
            line = f"{arm['name']} step {step}: {loss:.6f} against {truth:.6f}, gap {gap:.1e}"
            print(line)
            if not gap <= TOLERANCE:  # Written so that NaN fails.
                found.append(f"{line} exceeds {TOLERANCE}")
    if not pair["passed"]:
        found.append(f"the pair did not pass: {pair['verdict']}")
        found.extend(finding["message"] for finding in pair["findings"])
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parity", required=True, metavar="BINARY")
    parser.add_argument("--model", type=Path, metavar="DIR", help=f"default: download {MODEL}")
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="for parity; transformers always runs on the CPU",
    )
    args = parser.parse_args()
    if shutil.which(args.parity) is None:
        parser.error(f"{args.parity} is not an executable")
    if args.model and not (args.model / "config.json").is_file():
        parser.error(f"{args.model} holds no config.json")

    transformers.logging.disable_progress_bar()
    model = args.model or download()
    pairs = run_parity(args.parity, model, args.device)
    expected = reference_loss(model)
    found = [failure for pair in pairs for failure in failures(pair, expected)]
    for failure in found:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
