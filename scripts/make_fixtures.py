#!/usr/bin/env python3
"""Writes the small cases in fixtures/ with what transformers computes for them in float64."""

import argparse
import csv
import json
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from fixture_cases import CASES, Case
from reference_trainer import Run, Settings, checkpoint_names, train, train_in_fp16

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"

# At a near tie in routing, fp32 may honestly pick another expert than float64, and the runs then
# part with no bug present. Draws that come this close are refused.
MIN_MARGIN = 1e-5
# Likewise, another order of sums may overflow fp16 at a scale that is smaller by this factor.
OVERFLOW_MARGIN = 1.15
MAX_DRAWS = 50
MAX_CASE_BYTES = 250_000
CHECK_TOLERANCE = 2e-6


def draw_weights(case: Case, rng: np.random.Generator) -> dict[str, Tensor]:
    """Weights that keep activations near 1. At the usual 0.02, RoPE hardly moves the loss."""
    # A deep copy, since transformers rewrites the RoPE table in place.
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(case.config)))
    shapes = checkpoint_names(transformers.AutoModelForCausalLM.from_config(config).state_dict())
    if case.config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    weights = {}
    for name, like in sorted(shapes.items()):
        if name.endswith("e_score_correction_bias"):
            values = rng.normal(0.0, case.bias_std, like.shape)
        elif name.endswith(".bias"):
            values = rng.normal(0.0, 0.5, like.shape)
        elif name.endswith("norm.weight"):
            values = rng.uniform(0.6, 1.4, like.shape)
        else:
            values = rng.normal(0.0, like.shape[-1] ** -0.5, like.shape)
        weights[name] = torch.from_numpy(values).to(case.stored_as)
    return weights


def write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def write_checkpoint(folder: Path, case: Case, weights: dict[str, Tensor]) -> None:
    dtype = str(case.stored_as).removeprefix("torch.")
    write_json(folder / "config.json", {**case.config, "dtype": dtype})
    if case.files == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    weight_map = {
        name: f"model-{index % case.files + 1:05}-of-{case.files:05}.safetensors"
        for index, name in enumerate(weights)
    }
    for file in set(weight_map.values()):
        part = {name: weight for name, weight in weights.items() if weight_map[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    total_size = sum(weight.nbytes for weight in weights.values())
    write_json(
        folder / "model.safetensors.index.json",
        {"metadata": {"total_size": total_size}, "weight_map": weight_map},
    )


def write_expected(folder: Path, run: Run) -> None:
    rows = enumerate(zip(run.loss, run.grad_norm, strict=True), start=1)
    lines = [f"{step},{loss!r},{norm!r}\n" for step, (loss, norm) in rows]
    (folder / "expected.csv").write_text("step,loss,grad_norm\n" + "".join(lines))
    grads = {name: grad.float() for name, grad in run.grads_step1.items()}
    save_file(grads, folder / "grads_step1.safetensors")


def read_expected(folder: Path) -> Run:
    rows = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    return Run(
        loss=[float(row["loss"]) for row in rows],
        grad_norm=[float(row["grad_norm"]) for row in rows],
        grads_step1=load_file(folder / "grads_step1.safetensors"),
    )


def gaps(run: Run, truth: Run) -> dict[str, float]:
    """The largest gaps between two runs. A NaN anywhere comes through."""
    if odd := run.grads_step1.keys() ^ truth.grads_step1.keys():
        raise ValueError(f"gradients on one side only: {sorted(odd)}")
    # An idle expert's gradient is zero.
    grad_gaps = [
        float((run.grads_step1[name].double() - grad).norm() / grad.norm().clamp(min=1e-30))
        for name, grad in truth.grads_step1.items()
    ]
    return {
        "max_abs_loss": float(np.abs(np.subtract(run.loss, truth.loss)).max()),
        "max_rel_grad_norm": float(np.abs(np.divide(run.grad_norm, truth.grad_norm) - 1).max()),
        "max_rel_l2_grad_step1": float(np.max(grad_gaps)),
    }


def try_draw(folder: Path, case: Case, seed: int) -> bool:
    """Writes the case as drawn from `seed`, unless it comes near a tie or an overflow."""
    rng = np.random.default_rng(seed)
    write_checkpoint(folder, case, case.store(draw_weights(case, rng)))
    tokens = case.tokens(rng, case.config["vocab_size"])
    scaling = (
        train_in_fp16(folder, tokens, case.settings, OVERFLOW_MARGIN) if case.is_fp16 else None
    )
    if scaling and scaling.is_near_an_edge:
        return False
    skipped = scaling.skipped_steps if scaling else []
    truth = train(folder, tokens, case.settings, torch.float64, skipped)
    margins = [margin for margin in asdict(truth.margins).values() if margin is not None]
    if any(margin < MIN_MARGIN for margin in margins):
        return False

    np.save(folder / "tokens.npy", tokens.numpy().astype("<u2"))
    write_expected(folder, truth)
    description = {
        **case.settings.to_case(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "seed": seed,
        "fp32_vs_fp64": gaps(train(folder, tokens, case.settings, torch.float32, skipped), truth),
    }
    if scaling:
        description |= {"loss_scales": scaling.loss_scales, "skipped_steps": skipped}
    if margins:
        description["routing"] = asdict(truth.margins)
    write_json(folder / "case.json", description)
    return True


def make(folder: Path, case: Case) -> None:
    # Drawn aside, so that a failure leaves the stored case as it was.
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        if not any(try_draw(draft, case, seed) for seed in range(MAX_DRAWS)):
            sys.exit(f"{folder.name}: all {MAX_DRAWS} draws come near a tie or an overflow")
        size = sum(file.stat().st_size for file in draft.iterdir())
        if size >= MAX_CASE_BYTES:
            sys.exit(f"{folder.name}: {size} bytes, and the limit is {MAX_CASE_BYTES}")
        folder.mkdir(parents=True, exist_ok=True)
        # transformers would prefer a stale model.safetensors to a new indexed set.
        for stale in folder.glob("model*.safetensors*"):
            stale.unlink()
        for file in draft.iterdir():
            shutil.copyfile(file, folder / file.name)
    print(f"{folder.name}: wrote {size} bytes")


def check(folder: Path) -> bool:
    """Whether training a stored case again gives its stored answers."""
    tokens = torch.from_numpy(np.load(folder / "tokens.npy").astype(np.int64))
    skipped = json.loads((folder / "case.json").read_text()).get("skipped_steps", [])
    run = train(folder, tokens, Settings.from_case(folder / "case.json"), torch.float64, skipped)
    found = gaps(run, read_expected(folder))
    passed = all(gap <= CHECK_TOLERANCE for gap in found.values())
    figures = ", ".join(f"{name} {gap:.1e}" for name, gap in found.items())
    print(f"{folder.name}: {'ok' if passed else 'FAILED'} ({figures})")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--dir", type=Path, default=FIXTURES, help="default: fixtures/")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; train the stored cases and compare"
    )
    args = parser.parse_args()
    stored = sorted(path.parent.name for path in args.dir.glob("*/case.json"))
    known = stored if args.check else list(CASES)
    if not known:
        parser.error(f"no cases in {args.dir}")
    if unknown := [name for name in args.cases if name not in known]:
        parser.error(f"unknown case {unknown[0]}; choose from {', '.join(known)}")

    # The order of sums, and so the last digits, would otherwise depend on the number of cores.
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    names = args.cases or known
    if args.check:
        failed = [name for name in names if not check(args.dir / name)]
        return 1 if failed else 0
    for name in names:
        make(args.dir / name, CASES[name])
    return 0


if __name__ == "__main__":
    sys.exit(main())
