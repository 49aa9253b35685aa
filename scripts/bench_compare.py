#!/usr/bin/env python3
"""Times `parity compare` beside its two commands, run by themselves for the same steps.

The commands are fixtures/compare/train.py. Each figure is a median. Use an idle machine.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from harness import ROOT, read_pairs

STEPS = "6"


def seconds(command: Sequence[str], sizes: str) -> float:
    env = os.environ | {"SIZES": sizes}
    started = time.monotonic()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--sizes", default="48 2 24", help="width, layers and sequence length")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    script = str(ROOT / "fixtures/compare/train.py")
    baseline = [sys.executable, script, "--device", args.device, "--steps", STEPS]
    print("| Verdict | The two commands | `compare` | Ratio |\n|---|---|---|---|")
    for candidate in (baseline, [*baseline, "--accumulation", "2"]):
        alone, compared = [], []
        with tempfile.TemporaryDirectory() as out:
            lines = [shlex.join(command) for command in (baseline, candidate)]
            for _ in range(args.repeats):
                alone.append(seconds(baseline, args.sizes) + seconds(candidate, args.sizes))
                compared.append(seconds([args.binary, "compare", *lines, "--out", out], args.sizes))
            verdict = read_pairs(Path(out))[0]["verdict"]
        plain, whole = statistics.median(alone), statistics.median(compared)
        print(f"| {verdict} | {plain:.1f} s | {whole:.1f} s | {whole / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
