#!/usr/bin/env python3
"""Holds `parity compare` to pairs of PyTorch commands whose right verdict is known.

suites:
  released  bugs in released frameworks, with their fixed versions and controls (fixtures/released)
  swapped   the honest pairs among those, the other way round, so that each layout is written to
  planted   bugs in the update, planted in fixtures/compare/train.py, in bf16
  honest    variants of that script which differ by rounding alone, in fp32 and bf16
  gpu       the Trainer, and our own scripts under DDP and FSDP2 over NCCL, on one GPU

Run it with a Python that has scripts/requirements.txt. Other versions of packages are installed
under ~/.cache/parity-released.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from harness import ROOT, Json

RELEASED = ROOT / "fixtures/released"
TRAINERS = ROOT / "fixtures/compare"
CACHE = Path.home() / ".cache/parity-released"
ONE = "python train.py"
TWO = "torchrun --nproc-per-node 2 train.py"
UPDATE_BUGS = (
    "zero-rate double-rate late-schedule beta2 eps no-decay no-clip frozen unoptimized "
    "bf16-masters rounded-weights lost-moments"
)
# The options of both arms, the baseline's own, and the candidate's command.
HONEST = {
    "accumulation": ("", "", f"{ONE} --accumulation 4"),
    "ranks": ("", "", TWO),
    "attention": ("", "--attention eager", ONE),
    "compile": ("", "", f"{ONE} --compile inductor"),
    "sgd": ("--optimizer sgd", "", f"{ONE} --accumulation 2"),
    "muon": ("--optimizer muon", "", f"{TWO} --parallel fsdp2"),
    "lora": ("--model lora", "", f"{ONE} --accumulation 2"),
    "fp16": ("", "", f"{ONE} --accumulation 2 --optimizer fused"),
    "gpt2": ("--model gpt2", "", f"{ONE} --accumulation 2"),
    "cnn": ("--model cnn", "", f"{ONE} --accumulation 8"),
}


@dataclass
class Trial:
    name: str
    commands: list[str]
    is_bug: bool
    # The check that must be among those that fail, if it matters which.
    check: str | None = None
    pins: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)


def released(_: range) -> Iterator[Trial]:
    for case in json.loads((RELEASED / "cases.json").read_text()):
        commands = [case["baseline"], case["candidate"]]
        versions = [("bad", commands, case["bad"]), ("good", commands, case["good"])]
        if "control" in case:
            versions.append(("control", case["control"], case["bad"]))
        for label, pair, pins in versions:
            if pins is not None:
                name = f"{case['name']} ({label})"
                yield Trial(name, pair, label == "bad", pins=pins, env=case.get("env", {}))


def swapped(seeds: range) -> Iterator[Trial]:
    for trial in released(seeds):
        if not trial.is_bug:
            yield replace(trial, commands=trial.commands[::-1])


def planted(seeds: range) -> Iterator[Trial]:
    for seed in seeds:
        baseline = f"{ONE} --precision bf16 --seed {seed}"
        for bug in UPDATE_BUGS.split():
            candidate = f"{baseline} --accumulation 2 --bug {bug}"
            yield Trial(f"{bug} (seed {seed})", [baseline, candidate], True, "update")


def honest(seeds: range) -> Iterator[Trial]:
    for seed in seeds:
        for name, (shared, own, candidate) in HONEST.items():
            # fp16 is tried against itself, and against fp32.
            precisions = [("fp16", "fp16"), ("fp32", "fp16")]
            if name != "fp16":
                precisions = [("fp32", "fp32"), ("bf16", "bf16")]
            for due, seen in precisions:
                options = f"{shared} --seed {seed} --precision"
                commands = [f"{ONE} {own} {options} {due}", f"{candidate} {options} {seen}"]
                yield Trial(f"{name} ({due}, seed {seed})", commands, False)


def gpu(_: range) -> Iterator[Trial]:
    sft = "python sft.py --gpu"
    yield Trial("Trainer (fp32)", [sft, f"{sft} --batch-size 2 --accum 4"], False)
    yield Trial("Trainer (bf16)", [f"{sft} --bf16", f"{sft} --bf16 --padding-free"], False)
    yield Trial("Trainer, unclipped", [sft, f"{sft} --max-grad-norm 0"], True, "update")
    one = f"{ONE} --device cuda"
    yield Trial("CNN (TF32)", [f"{one} --model cnn", f"{one} --model cnn --accumulation 8"], False)
    half = f"{one} --precision fp16"
    yield Trial("scaler (fp16)", [half, f"{half} --optimizer fused --accumulation 2"], False)
    for precision in ("fp32", "bf16"):
        single = f"{one} --precision {precision}"
        fsdp2 = sharing_one_gpu(f"{single} --parallel fsdp2")
        late = sharing_one_gpu(f"{single} --parallel fsdp2 --bug late-schedule")
        yield Trial(f"FSDP2 ({precision})", [single, fsdp2], False)
        yield Trial(f"FSDP2 as the baseline ({precision})", [fsdp2, single], False)
        yield Trial(f"FSDP2, late schedule ({precision})", [single, late], True, "update")
        yield Trial(f"compile ({precision})", [single, f"{single} --compile inductor"], False)
    experts = "python decoder_train.py --device cuda --experts --precision bf16"
    sharded = f"{experts} --parallel fsdp2"
    yield Trial("experts, DDP", [experts, sharing_one_gpu(f"{experts} --attention sdpa")], False)
    yield Trial("experts, FSDP2", [experts, sharing_one_gpu(f"{sharded} --recompute")], False)
    for bug, check in (("all-off-1%", "gradients"), ("hidden-epsilon", "activations")):
        yield Trial(f"experts, {bug}", [experts, f"{experts} --bug {bug}"], True, check)
    for bug in ("bf16-reduction", "no-regather"):
        commands = [sharing_one_gpu(sharded), sharing_one_gpu(f"{sharded} --bug {bug}")]
        yield Trial(f"experts, {bug}", commands, True, "collectives")
    unwaited = sharing_one_gpu(f"{experts} --parallel by-hand --bug unwaited")
    yield Trial("experts, unwaited", [experts, unwaited], True, "collectives")


def sharing_one_gpu(command: str) -> str:
    """NCCL lets two ranks have one GPU if it takes them for two hosts."""
    launcher = "NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 torchrun --nproc-per-node 2 --no-python"
    return f"{launcher} sh -c 'NCCL_HOSTID=host$RANK exec {command}'"


SUITES = {
    "released": released,
    "swapped": swapped,
    "planted": planted,
    "honest": honest,
    "gpu": gpu,
}


def install(pin: str) -> Path:
    """Beside the one torch, and with none of its own dependencies."""
    folder = CACHE / pin.replace("==", "-")
    if not folder.exists():
        unfinished = Path(f"{folder}.partial")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        env = os.environ | {"DS_BUILD_OPS": "0"}
        subprocess.run([*pip, "--no-compile", "--target", unfinished, pin], env=env, check=True)
        unfinished.rename(folder)
    return folder


def compare(binary: Path, trial: Trial) -> tuple[int, Json | str]:
    """The exit code, with the pair's result or else what went wrong."""
    env = os.environ | trial.env | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    env["PYTHONPATH"] = os.pathsep.join(str(install(pin)) for pin in trial.pins)
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        for script in [*RELEASED.glob("*.py"), *TRAINERS.glob("*.py")]:
            shutil.copy(script, folder)
        command = [str(binary), "compare", *trial.commands, *trial.flags, "--json"]
        run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return run.returncode, json.loads(run.stdout)["pairs"][0] if run.stdout else run.stderr


def in_words(pair: Json) -> str:
    if pair["reason"] or pair["findings"]:
        return str(pair["reason"] or pair["findings"][0]["message"])
    shares = [it["gap"] / it["bound"] for it in pair["gradients"] if it["bound"] not in (0, "inf")]
    words = f"{pair['verdict']}, with {max(shares, default=0):.0%} of a gradient's bound used"
    sites = [it for it in pair.get("activations", ()) if it["kind"] != "gradient"]
    if shares := [float(it["gap"]) / float(it["bound"]) for it in sites]:
        words += f", and {max(shares):.0%} of an activation's"
    return words


def attempt(binary: Path, trial: Trial) -> bool:
    started = time.monotonic()
    code, pair = compare(binary, trial)
    is_right = code == trial.is_bug
    if trial.check is not None and isinstance(pair, dict):
        is_right &= pair["checks"][trial.check] == "failed"
    said = pair if isinstance(pair, str) else in_words(pair)
    seconds = time.monotonic() - started
    print(f"{'ok   ' if is_right else 'WRONG'} {trial.name}, {seconds:.0f} s: {said}", flush=True)
    return is_right


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="only the trials whose names contain one of these")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1, help="how many (default: 1)")
    parser.add_argument("--jobs", type=int, default=1, help="trials to run side by side")
    args = parser.parse_intermixed_args()

    trials = list(SUITES[args.suite](range(args.first_seed, args.first_seed + args.seeds)))
    if unknown := [name for name in args.names if not any(name in it.name for it in trials)]:
        parser.error(f"no trial's name contains {unknown[0]}")
    trials = [it for it in trials if not args.names or any(name in it.name for name in args.names)]
    # Before any trial, so that no two install the same.
    for pin in {pin for trial in trials for pin in trial.pins}:
        install(pin)
    with ThreadPoolExecutor(args.jobs) as pool:
        verdicts = list(pool.map(partial(attempt, args.binary.resolve()), trials))
    for is_bug, words in ((True, "bugs caught"), (False, "honest pairs passed")):
        own = [right for it, right in zip(trials, verdicts, strict=True) if it.is_bug == is_bug]
        if own:
            print(f"{sum(own)} of {len(own)} {words}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
