"""Sets the memory that `parity check` estimates beside the peak that a run takes, on the CPU.

Each case draws a small model, a batch and a layout of up to 1,024 ranks.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from false_alarms import Table, draw_config, inline

MAX_RANKS = 1024
# These keep a case to a few seconds and a few GiB.
MAX_REPLICATED_WEIGHTS = 1.2e8
MAX_PRODUCTS = 6e9
DATA_PARALLEL = [(1, 1), (2, 1), (8, 1), (64, 1), (512, 1), (1, 2), (1, 8), (1, 64), (4, 4)]


def draw_case(draw: random.Random) -> tuple[Table, Table, Table]:
    """A config, the scenario's data, and an arm."""
    while True:
        config = draw_config(draw, "deepseek" if draw.random() < 0.2 else "llama")
        hidden, vocab = draw.choice([8, 32, 96, 256]), draw.choice([16, 256, 2048, 8192])
        config |= {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": vocab}
        ddp, fsdp = draw.choice(DATA_PARALLEL)
        tp, cp, pp, microbatches = (draw.choice([1, 1, 1, 2]) for _ in range(4))
        ranks = ddp * fsdp * tp * cp * pp
        seq_len = draw.choice([8, 32, 128, 512])
        batch = ddp * fsdp * microbatches * draw.choice([1, 2, 8])
        weights = 2 * vocab * hidden + 13 * config["num_hidden_layers"] * hidden**2
        if (
            ranks <= MAX_RANKS
            and config["num_key_value_heads"] % tp == 0
            and weights * ranks < MAX_REPLICATED_WEIGHTS
            and max(weights, 1e5) * seq_len * batch < MAX_PRODUCTS
        ):
            arm = {
                "layout": f"ddp{ddp}+fsdp{fsdp}+tp{tp}+cp{cp}+pp{pp}",
                "microbatches": microbatches,
                "precision": draw.choice(["fp32", "bf16"]),
            }
            return config, {"seq_len": seq_len, "global_batch": batch}, arm


def estimate_over_peak(parity: Path, seed: int, folder: Path) -> float:
    config, data, arm = draw_case(random.Random(seed))
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    lines = [
        'model.config = "config.json"',
        f"data = {inline(data)}",
        "train = { steps = 3, lr = 1e-3 }",
        f'[[pair]]\nbaseline = "golden"\ncandidate = {inline(arm)}',
    ]
    (folder / "parity.toml").write_text("\n".join(lines), encoding="utf-8")
    plan = subprocess.check_output([parity, "check", "--device", "cpu"], cwd=folder, text=True)
    estimate = int(re.findall(r"about (\d+) MiB", plan)[0])
    quiet = subprocess.DEVNULL
    run = subprocess.Popen(
        [parity, "run", "--device", "cpu"], cwd=folder, stdout=quiet, stderr=quiet
    )
    _, status, usage = os.wait4(run.pid, 0)
    # With no golden to meet, a run that reaches its end fails.
    if os.waitstatus_to_exitcode(status) != 1:
        sys.exit(f"case {seed} did not run: {inline(arm)}")
    peak = usage.ru_maxrss / 1024
    print(f"{seed}: {inline(arm)}: {estimate} MiB for {peak:.0f}", flush=True)
    return estimate / peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parity", type=Path, default=Path("target/release/parity"))
    parser.add_argument("--cases", type=int, default=60)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parity = args.parity.resolve()
        ratios = sorted(
            estimate_over_peak(parity, seed, Path(folder)) for seed in range(args.cases)
        )
    under, over = sum(ratio < 1 for ratio in ratios), sum(ratio > 2 for ratio in ratios)
    print(f"estimate / peak: {ratios[0]:.2f} to {ratios[-1]:.2f}", end=", ")
    print(f"median {ratios[len(ratios) // 2]:.2f}; {under} under 1 and {over} over 2")
    return 1 if under else 0


if __name__ == "__main__":
    sys.exit(main())
