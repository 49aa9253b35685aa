"""The record folder that all ranks' reports come to."""

import json
import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import digests
from .parts import missing
from .reports import Obstacles, RankReport, Replicas, StepReport
from .routers import Flips
from .tensor_files import GRADIENTS, UPDATED


def _unequal_copies(by_rank: Iterable[Replicas]) -> dict[str, list[int]]:
    """Each weight whose copies differ, with two ranks that disagree."""
    first: dict[tuple[str, tuple[int, ...]], tuple[int, int]] = {}
    unequal: dict[str, list[int]] = {}
    for rank, replicas in enumerate(by_rank):
        for name, (shard, bits) in replicas.items():
            other, expected = first.setdefault((name, tuple(shard)), (rank, bits))
            if bits != expected:
                unequal.setdefault(name, [other, rank])
    return unequal


def _for_json(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _joined(by_rank: Iterable[dict[str, float]]) -> dict[str, float | str]:
    return {name: _for_json(value) for own in by_rank for name, value in own.items()}


def _gradient_norms(by_rank: list[StepReport]) -> dict[str, float | str]:
    parts: dict[str, dict[tuple[int, ...], float]] = {
        name: {(): squares} for report in by_rank for name, squares in report.squares.items()
    }
    for name, term in (it for report in by_rank for it in report.terms.items()):
        parts.setdefault(name, {}).setdefault(term.shard, term.squares)
    return {name: _for_json(math.sqrt(sum(each.values()))) for name, each in parts.items()}


def _microbatches(by_rank: list[StepReport]) -> list[dict[str, object]]:
    """Ranks that saw the same rows count once."""
    first = {frozenset(by_rank[rank].batch.rows): rank for rank in reversed(range(len(by_rank)))}
    sums = ("loss", "weights", "weight_squares", "cross_entropy")
    return [
        {"rank": rank, "targets": it.targets} | {key: _for_json(getattr(it, key)) for key in sums}
        for rank in sorted(first.values())
        for it in by_rank[rank].microbatches
    ]


def _flips(by_rank: list[StepReport]) -> dict[str, dict[str, object]]:
    sites: dict[str, list[Flips]] = {}
    for site, flips in (it for report in by_rank for it in report.flips.items()):
        sites.setdefault(site, []).append(flips)
    return {
        site: {
            "tokens": sum(flips.tokens for flips in each),
            "margin": _for_json(max(flips.margin for flips in each)),
        }
        for site, each in sites.items()
    }


def _missing_parts(by_rank: list[StepReport]) -> dict[str, list[tuple[int, int]]]:
    totals = {name: total for report in by_rank for name, total in report.totals.items()}
    each = {
        name: missing(total, [report.parts.get(name, {}) for report in by_rank])
        for name, total in totals.items()
    }
    return {name: places for name, places in each.items() if places}


def _optimizer(by_rank: list[StepReport]) -> dict[str, list[float]]:
    settings: dict[str, set[float]] = {}
    for name, values in (it for report in by_rank for it in report.optimizer.items()):
        settings.setdefault(name, set()).update(filter(math.isfinite, values))
    return {name: sorted(values) for name, values in settings.items()}


class RecordFolder:
    """Joins the ranks' reports, a step at a time. docs/your-trainer.md gives the files."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._metrics: list[str] = []
        self._batches: dict[int, str] = {}
        self._updated: dict[int, str] = {}
        self._drift: list[dict[str, object]] = []
        self._observed: list[dict[str, object]] = []
        self._recorded: list[dict[str, object]] = []

    def add_step(self, by_rank: list[StepReport]) -> None:
        """The loss is the mean over the ranks that have one."""
        step = by_rank[0].step
        norm = by_rank[0].grad_norm
        if norm is None:
            norm = math.sqrt(sum(it for report in by_rank for it in report.squares.values()))
        loss = statistics.mean(report.loss for report in by_rank if report.loss is not None)
        line: dict[str, object] = {
            "step": step,
            "loss": _for_json(loss),
            "grad_norm": _for_json(norm),
        }
        if by_rank[0].has_scaler and not math.isfinite(norm):
            # The scaler has skipped this step, as it is meant to.
            line["grad_norm"] = None
        self._metrics.append(json.dumps(line) + "\n")
        self._add_norms(step, _gradient_norms(by_rank))

        rows = {row: length for report in by_rank for row, length in report.batch.rows.items()}
        if rows:
            self._batches[step] = digests.added(rows)
        if updated := [digest for report in by_rank for digest in report.updated]:
            self._updated[step] = digests.added(updated)
        if not self._drift:
            unequal = _unequal_copies(report.replicas for report in by_rank).items()
            self._drift = [{"step": step, "tensor": name, "ranks": two} for name, two in unequal]

        # Ranks that saw the same rows, as under tensor parallelism, count once.
        counts = {frozenset(report.batch.rows): report.batch.tokens for report in by_rank}
        counted = [count for count in counts.values() if count is not None]
        tokens = sum(counted) if counted else None
        rates = dict.fromkeys(rate for report in by_rank for rate in report.rates)
        self._observed.append({"step": step, "rates": [*map(_for_json, rates)], "tokens": tokens})

        used = {name: norm for report in by_rank for name, norm in report.used_norms.items()}
        is_kept = all(report.is_kept for report in by_rank)
        checksums = {name: it for report in by_rank for name, it in report.checksums.items()}
        self._recorded.append(
            {
                "step": step,
                "rows": [len(rows), sum(rows.values())],
                "clip_norm": by_rank[0].clip_norm,
                "early_clips": sorted({at for report in by_rank for at in report.early_clips}),
                "has_scaler": by_rank[0].has_scaler,
                "gradients": digests.added(checksums.values()) if checksums else None,
                "checksums": checksums if step == 1 else {},
                "is_kept": is_kept,
                "reads_early": by_rank[0].reads_early,
                "used_norm": _for_json(math.hypot(*used.values())) if used else None,
                "used_norms": {name: _for_json(it) for name, it in used.items() if is_kept},
                "gradient_distances": _joined(it.distances.get(GRADIENTS, {}) for it in by_rank),
                "updated_distances": _joined(it.distances.get(UPDATED, {}) for it in by_rank),
                "gradient_slopes": _joined(report.slopes for report in by_rank),
                "worst_rows": _joined(report.worst_rows for report in by_rank),
                "microbatches": _microbatches(by_rank),
                "changes_gradients": any(report.changes_gradients for report in by_rank),
                "flips": _flips(by_rank),
                "missing_parts": _missing_parts(by_rank),
                "optimizer": _optimizer(by_rank),
            }
        )

    def _add_norms(self, step: int, norms: dict[str, float | str]) -> None:
        """Appended, since a long run has many."""
        self._out.mkdir(parents=True, exist_ok=True)
        mode = "w" if step == 1 else "a"
        with (self._out / "gradient_norms.jsonl").open(mode, encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "norms": norms}) + "\n")

    def write(self, by_rank: list[RankReport]) -> None:
        weights = {name: it for report in by_rank for name, it in report.starting_digests.items()}
        updated = {"updated": self._updated} if self._updated else {}
        self._write("digests.json", {"weights": weights, "batches": self._batches, **updated})
        self._write("replicas.json", self._drift)
        self._write("observed.json", _observed(by_rank) | {"steps": self._observed})
        self._write("recording.json", _recording(by_rank) | {"steps": self._recorded})
        # Last, so that a folder with a curve is whole.
        self._replace("metrics.jsonl", "".join(self._metrics))

    def _write(self, name: str, value: object) -> None:
        self._replace(name, json.dumps(value))

    def _replace(self, name: str, text: str) -> None:
        self._out.mkdir(parents=True, exist_ok=True)
        partial = self._out / f".{name}"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self._out / name)


def _observed(by_rank: list[RankReport]) -> dict[str, Any]:
    roles = sorted({role for report in by_rank for role in report.dtypes})
    return {
        "ranks": len(by_rank),
        "wrappers": sorted({wrapper for report in by_rank for wrapper in report.wrappers}),
        "dtypes": {
            role: sorted({dtype for report in by_rank for dtype in report.dtypes.get(role, ())})
            for role in roles
        },
        "versions": by_rank[0].versions,
        "controls": by_rank[0].controls,
    }


def _recording(by_rank: list[RankReport]) -> dict[str, Any]:
    def joined(each: list[Obstacles]) -> Obstacles:
        parts = {part for obstacles in each for part in obstacles}
        return {
            part: {name: why for it in each for name, why in it.get(part, {}).items()}
            for part in parts
        }

    tensors = [
        {"name": name, "elements": elements, "is_trained": name in report.trained}
        for report in by_rank
        for name, elements in report.sizes.items()
    ]
    own_form = [checksum for report in by_rank for checksum in report.own_form]
    return {
        "is_attached": by_rank[0].is_attached,
        "can_follow": all(report.can_follow for report in by_rank),
        "own_form": digests.added(own_form) if own_form else None,
        "tensors": tensors,
        "drop_rates": sorted({rate for report in by_rank for rate in report.drop_rates}),
        "autocasts": any(report.autocasts for report in by_rank),
        "is_partly_compiled": any(report.is_partly_compiled for report in by_rank),
        "has_coarse_weights": any(report.has_coarse_weights for report in by_rank),
        "ops": [
            {"op": op, "module": module, "dtype": dtype}
            for op, module, dtype in sorted({it for report in by_rank for it in report.op_dtypes})
        ],
        "epsilons": {name: it for report in by_rank for name, it in report.epsilons.items()},
        "frequencies": {
            name: [*map(_for_json, values)]
            for report in by_rank
            for name, values in report.frequencies.items()
        },
        "collectives": [
            {"rank": rank, "step": 1, "events": report.collectives}
            for rank, report in enumerate(by_rank)
            if report.collectives is not None
        ],
        "unequal_at_start": list(_unequal_copies(it.starting_replicas for it in by_rank)),
        "unread": joined([report.unread for report in by_rank]),
        "unwritten": joined([report.unwritten for report in by_rank]),
    }
