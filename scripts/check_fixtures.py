#!/usr/bin/env python3
"""Trains fixtures/llama and fixtures/deepseek, and holds each layout to PyTorch's float64 run."""

import argparse
import csv
import json
import math
import sys
import tempfile
from array import array
from pathlib import Path

from harness import ROOT, case_sections, findings, run_parity, write_scenario

ON_THREADS = {
    "llama": "single ddp2 fsdp2 fsdp8 tp2 tp4 ddp2+tp2 fsdp2+tp2 ddp2+fsdp2",
    "deepseek": "single ddp2 fsdp2 tp2 fsdp2+ep2 fsdp4+ep2 fsdp8+ep8 fsdp2+tp2+ep4",
}
# Fewer, and of 2 and 4 ranks, since a call between processes that share a GPU is slow.
ON_PROCESSES = {
    "llama": "fsdp2 cp2 pp2 ddp2+tp2 cp2+pp2",
    "deepseek": "fsdp2+ep2 fsdp2+tp2+ep4",
}
# DeepSeek's routing flips in bf16, so that run has nothing to be held to.
PRECISIONS = {"llama": ["fp32", "bf16"], "deepseek": ["fp32"]}
# Absolute for the loss, and relative for the others.
BOUNDS = {"fp32": {"loss": 1e-5, "grad_norm": 1e-4, "gradient": 1e-5}, "bf16": {"loss": 1e-2}}

Gap = tuple[float, str]  # its size, and where it is


def read_tensors(path: Path) -> dict[str, "array[float]"]:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] != "F32":
            raise SystemExit(f"{path}: {name} is {entry['dtype']}, not F32")
        first, last = entry["data_offsets"]
        tensors[name] = array("f", data[start + first : start + last])
    return tensors


def worst(gaps: list[Gap]) -> Gap:
    # max() would drop a NaN.
    return max((math.inf if math.isnan(size) else size, place) for size, place in gaps)


def curve_gap(case: Path, record: Path, key: str, steps: int | None) -> Gap:
    due = list(csv.DictReader((case / "expected.csv").read_text().splitlines()))[:steps]
    seen = [json.loads(line) for line in (record / "metrics.jsonl").read_text().splitlines()]
    if [row["step"] for row in seen] != [int(row["step"]) for row in due]:
        return math.inf, f"{len(seen)} steps of {len(due)}"
    gaps = []
    for row, truth in zip(seen, due, strict=True):
        scale = 1.0 if key == "loss" else float(truth[key])
        gaps.append((abs(float(row[key]) - float(truth[key])) / scale, f"step {row['step']}"))
    return worst(gaps)


def gradient_gap(case: Path, record: Path) -> Gap:
    due = read_tensors(case / "grads_step1.safetensors")
    seen = read_tensors(record / "grads/step-1.safetensors")
    gaps = [(math.inf, f"{name}, on one side only") for name in due.keys() ^ seen.keys()]
    for name in due.keys() & seen.keys():
        same_size = len(seen[name]) == len(due[name])
        distance = math.dist(seen[name], due[name]) if same_size else math.inf
        # An expert that got no token owes exact zeros.
        gaps.append((distance / max(math.hypot(*due[name]), sys.float_info.min), name))
    return worst(gaps)


def check(name: str, args: argparse.Namespace, folder: Path) -> bool:
    case, out = ROOT / "fixtures" / name, folder / name
    usual = ON_THREADS if args.transport == "local" else ON_PROCESSES
    layouts = args.layout or usual[name].split()
    precisions = [it for it in PRECISIONS[name] if args.precision in (None, it)]
    if not precisions:
        raise SystemExit(f"{name} is not checked in {args.precision}")
    lone_arms = {"baseline": "golden", "candidate": layouts, "precision": precisions}
    scenario = write_scenario(folder / f"{name}.toml", case_sections(case), [lone_arms])
    options = ["--device", args.device, "--transport", args.transport, "--records"]
    options += ["--steps", args.steps] if args.steps else []

    problems: list[str] = []
    seen: dict[str, list[Gap]] = {}
    for pair in run_parity(args.parity, out, "run", scenario, *options):
        arm, precision = pair["candidate"]["name"], pair["candidate"]["precision"]
        record = out / "records" / name / f"{arm}.{precision}"
        found = findings(pair)
        for key, bound in BOUNDS[precision].items():
            if key == "gradient":
                size, place = gradient_gap(case, record)
            else:
                size, place = curve_gap(case, record, key, args.steps)
            seen.setdefault(f"{precision} {key}", []).append((size, place))
            if size > bound:
                found.append(f"{key} is off by {size:.1e} at {place}; the bound is {bound:.0e}")
        problems += [f"{name}, {arm}, {precision}: {it}" for it in found]

    summary = ", ".join(f"{label} {worst(gaps)[0]:.1e}" for label, gaps in seen.items())
    print(*problems, f"{name}, {len(layouts)} layouts, worst gaps: {summary}", sep="\n", flush=True)
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parity", default="target/release/parity", metavar="BIN")
    parser.add_argument("--case", choices=list(ON_THREADS), help="default: both")
    parser.add_argument("--layout", action="append", help="in place of the usual ones; repeatable")
    parser.add_argument("--precision", choices=list(BOUNDS), help="default: both, for llama")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--transport", default="local")
    parser.add_argument("--steps", type=int, help="default: all 20")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = [args.case] if args.case else list(ON_THREADS)
        passed = [check(name, args, Path(folder)) for name in cases]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
