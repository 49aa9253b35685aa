#!/usr/bin/env python3
"""Plants bugs in a PyTorch trainer, and counts those caught, the causes right and the false alarms.

suites:
  bugs    each bug in fixtures/compare/decoder_train.py, against the same script without it
  honest  variants of that script, and of fixtures/compare/train.py, that differ by rounding alone
  long    the same for 20 steps, of which only the first keeps whole tensors

A cause is right if the pair's first finding has the words that are listed for its bug.
"""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from check_compare import HONEST, Trial, compare, in_words

ONE = "python decoder_train.py"
TWO = "torchrun --nproc-per-node 2 decoder_train.py"
HALVES = f"{ONE} --accumulation 2"
BY_HAND = f"{TWO} --parallel by-hand"
FSDP2 = f"{TWO} --parallel fsdp2"


@dataclass(frozen=True)
class Bug:
    name: str
    # What the first finding must say.
    words: str
    candidate: str = HALVES
    baseline: str = ONE
    # None if it fits both kinds of model.
    has_experts: bool | None = None
    needs_bf16: bool = False


BUGS = [
    Bug("all-off-1%", "gradient is scaled by 1.0"),
    Bug("one-off-3%", "layers.1.attention.value.weight is scaled by 1.0"),
    Bug("rows-halved", "head.weight is scaled by 0.50 in rows 40 to 42"),
    Bug("expert-halved", "layers.1.mlp.down is scaled by 0.50 in slice 2", has_experts=True),
    Bug("steps-4-and-5", "at step 4 the gradient of layers.1.attention.value.weight"),
    Bug("bias-twice", "first part in layers.1.attention:"),
    Bug("attention-scale", "first part in layers.1.attention:"),
    Bug("backward-scale", "layers.1.mlp.", has_experts=False),
    Bug("norm-epsilon", "layers.0.attention_norm has an epsilon of 1e-5"),
    Bug("hidden-epsilon", "first part in layers.0.attention_norm:"),
    Bug("bf16-softmax", "the softmax in layers.1.attention in bf16", needs_bf16=True),
    Bug("bf16-loss", "its loss in bf16", needs_bf16=True),
    Bug("dropout", "trains with dropout of 0.1", has_experts=False),
    Bug("router-bias", "first part in layers.1.mlp:", has_experts=True),
    Bug("aux-doubled", "an auxiliary loss, is 2.0", has_experts=True),
    Bug("aux-times-ranks", "scaled by the number of ranks", TWO, has_experts=True),
    Bug("mean-of-means", "mean of means: its microbatches", f"{ONE} --accumulation 4"),
    Bug("mean-of-means", "mean of means: its ranks", TWO),
    Bug("divisor", "the candidate's loss has a divisor of"),
    Bug("last-microbatch", "keeps only the last of 2 microbatches"),
    Bug("other-data", "different batches"),
    Bug("unreduced-norms", "lacks the part of rank 1", BY_HAND),
    Bug("unwaited", "never waited for", BY_HAND),
    Bug("bf16-reduction", "gradients travel in bf16", TWO),
    Bug("bf16-reduction", "gradients travel in bf16", FSDP2, FSDP2),
    Bug("no-regather", "backward all-gather: missing", FSDP2, FSDP2),
    Bug("schedule", "whose schedule has that rate at step 2"),
    Bug("bias-correction", "Adam with no bias correction would"),
    Bug("not-updated", "norm.weight is zero, so it is not updated"),
    Bug("partial-clip", "clipping misses"),
]
# The baseline and the candidate.
VARIANTS = {
    "attention": (ONE, f"{ONE} --attention sdpa --accumulation 2 --recompute"),
    "ranks": (f"{ONE} --attention sdpa", f"{TWO} --accumulation 2"),
    "fsdp2": (ONE, FSDP2),
    "fsdp2 as the baseline": (FSDP2, f"{BY_HAND} --attention sdpa"),
}


def bugs(seed: int, precision: str) -> Iterator[tuple[Trial, str]]:
    for bug in BUGS:
        if precision == "bf16" or not bug.needs_bf16:
            for has_experts in (False, True) if bug.has_experts is None else (bug.has_experts,):
                options = f"--seed {seed} --precision {precision}" + " --experts" * has_experts
                commands = [f"{bug.baseline} {options}", f"{bug.candidate} {options}"]
                commands[1] += f" --bug {bug.name}"
                yield Trial(f"{bug.name} ({options})", commands, True), bug.words


def honest(seed: int, precision: str) -> Iterator[tuple[Trial, str]]:
    """A quarter of them have experts."""
    options = f"--seed {seed} --precision {precision}"
    for name, commands in VARIANTS.items():
        for own in (options, f"{options} --experts"):
            yield Trial(f"{name} ({own})", [f"{it} {own}" for it in commands], False), ""
    for name, (shared, own, candidate) in HONEST.items():
        if name not in ("fp16", "compile"):
            pair = [f"python train.py {own}", candidate]
            yield (
                Trial(f"{name} ({options})", [f"{it} {shared} {options}" for it in pair], False),
                "",
            )


def long(seed: int, precision: str) -> Iterator[tuple[Trial, str]]:
    for trial, words in honest(seed, precision):
        yield replace(trial, flags=["--steps", "20", "--disk", "0"]), words


def attempt(binary: Path, task: tuple[Trial, str]) -> tuple[bool, bool]:
    """Whether the verdict is right, and whether the cause is."""
    trial, words = task
    code, pair = compare(binary, trial)
    said = pair if isinstance(pair, str) else in_words(pair)
    is_right = code == trial.is_bug
    has_cause = is_right and words in said
    mark = "ok   " if has_cause else "CAUSE" if is_right else "WRONG"
    print(f"{mark} {trial.name}: {said}", flush=True)
    return is_right, has_cause


def main() -> int:
    suites = {"bugs": bugs, "honest": honest, "long": long}
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("names", nargs="*", help="only the trials whose names contain one of these")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: both")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1, help="how many (default: 1)")
    parser.add_argument("--jobs", type=int, default=1, help="trials to run side by side")
    args = parser.parse_intermixed_args()

    tasks = [
        task
        for seed in range(args.first_seed, args.first_seed + args.seeds)
        for precision in ([args.precision] if args.precision else ["fp32", "bf16"])
        for task in suites[args.suite](seed, precision)
        if not args.names or any(name in task[0].name for name in args.names)
    ]
    if not tasks:
        parser.error("no trial has such a name")
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = list(pool.map(partial(attempt, args.binary.resolve()), tasks))
    right, caused = map(sum, zip(*outcomes, strict=True))
    if args.suite == "bugs":
        print(f"{right} of {len(tasks)} bugs caught, {caused} with the right cause")
    else:
        print(f"{len(tasks) - right} false alarms or errors in {len(tasks)} honest pairs")
    return 0 if caused == len(tasks) else 1


if __name__ == "__main__":
    sys.exit(main())
