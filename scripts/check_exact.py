#!/usr/bin/env python3
"""Requires the bits of `single` from every layout under exact arithmetic.

`sweep` takes every layout for a few steps. `long` takes six for many steps, which between them
cover every axis, 3 ranks, ZeRO, microbatches and a resume under another layout; between processes
it takes four small ones.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from harness import ROOT, Json, Table, bit_differences, findings, run_parity, write_scenario

PRESETS = (ROOT / "models/spec/src/presets").glob("*-tiny.json")
MODELS = sorted(path.name.removesuffix("-tiny.json") for path in PRESETS)
WITH_EXPERTS = ["deepseek", "qwen3-moe"]
PRECISIONS = ["fp32", "bf16"]
PARTS = ["sweep", "long"]
# Sizes that 3, 6 and 8 ranks can share. cp8 needs the longer sequence.
BATCH = 24
SEQ_LEN = {"sweep": 48, "long": 24}


def long_arms(model: str, steps: int, transport: str) -> list[Table]:
    ep2, ep4 = ("+ep2", "+ep4") if model in WITH_EXPERTS else ("", "")
    if transport != "local":
        plain: list[Table] = [{"layout": it} for it in [f"fsdp2{ep2}", "tp2", "cp2+pp2"]]
        return [*plain, {"layout": "ddp3", "zero": 2}]
    return [
        {"layout": "ddp3", "microbatches": 2, "zero": 2},
        {"layout": f"ddp2+fsdp2{ep2}"},
        {"layout": f"fsdp2+tp2{ep4}", "sequence_parallel": True, "loss_parallel": True},
        {"layout": "cp3", "recompute": True},
        {"layout": "tp2+cp2+pp2", "microbatches": 4},
        {"layout": "tp4", "resume": {"step": steps // 2, "layout": "fsdp3+pp2"}},
    ]


def run(model: str, part: str, args: argparse.Namespace, folder: Path) -> list[Json]:
    steps = args.sweep_steps if part == "sweep" else args.steps
    sections: dict[str, Table] = {
        "model": {"preset": f"{model}-tiny"},
        "data": {"seq_len": SEQ_LEN[part], "global_batch": BATCH},
        "train": {"steps": steps, "lr": 3e-3, "arithmetic": "exact"},
    }
    if args.recipes:
        sections["data"] = {**sections["data"], "document_end": 0}
        if model in WITH_EXPERTS:
            sections["train"] = {**sections["train"], "aux_loss_coef": 0.01}
    pair = {
        "baseline": "single",
        "candidate": "ddp2" if part == "sweep" else long_arms(model, steps, args.transport),
        "precision": [args.precision] if args.precision else PRECISIONS,
    }
    scenario = write_scenario(folder / f"{model}-{part}.toml", sections, [pair])
    verb = ["sweep", "--exact", "--ranks", args.ranks] if part == "sweep" else ["run"]
    options = ["--device", args.device, "--transport", args.transport]
    return run_parity(args.parity, scenario.with_suffix(""), *verb, scenario, *options)


def problems(pair: Json) -> list[str]:
    found = findings(pair) + bit_differences(pair["baseline"], pair["candidate"])
    if pair["verdict"] != "bitwise":
        found.insert(0, f"the verdict is {pair['verdict']}")
    return [f"{pair['name']}: {it}" for it in found]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parity", default="target/release/parity", metavar="BIN")
    parser.add_argument("--part", choices=PARTS, help="default: both")
    parser.add_argument("--model", choices=MODELS, help="default: all")
    parser.add_argument("--recipes", action="store_true", help="packing and an auxiliary loss")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: both")
    parser.add_argument("--ranks", type=int, default=8, help="of the sweep")
    parser.add_argument("--sweep-steps", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200, help="of the long runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--transport", default="local")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep scenarios and reports here")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, to leave room for a resume")

    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for part in [args.part] if args.part else PARTS:
            for model in [args.model] if args.model else MODELS:
                start = time.monotonic()
                found = [problems(pair) for pair in run(model, part, args, folder)]
                for line in (line for lines in found for line in lines):
                    print(line)
                share = f"{found.count([])} of {len(found)} pairs have equal bits"
                print(f"{model}, {part}: {share} ({time.monotonic() - start:.0f} s)", flush=True)
                failed = failed or any(found)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
