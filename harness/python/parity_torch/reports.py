"""What each rank has seen, and the record folder that all ranks' reports come to."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import digests
from .batches import Batch
from .slots import Slot
from .tensor_files import GRADIENTS, UPDATED

# By part ("weights" or "gradients") and by tensor: the reason.
Obstacles = dict[str, dict[str, str]]
# By tensor: which part of it a rank holds, and a checksum of that.
Replicas = dict[str, tuple[list[int], int]]


@dataclass
class StepReport:
    """Whole tensors are reported by one rank only, their owner."""

    step: int
    loss: float | None = None
    batch: Batch = field(default_factory=Batch)
    rates: list[float] = field(default_factory=list)
    clip_norm: float | None = None
    early_clips: list[int] = field(default_factory=list)
    has_scaler: bool = False
    # Whether its gradients were read where they are clipped, and not at the optimizer.
    reads_early: bool = False
    # Whether its whole tensors are on disk.
    is_kept: bool = False
    # The norm that the trainer itself reports, which is then held to its gradients.
    grad_norm: float | None = None
    # Of each gradient: the sum of its squares, and its checksum.
    squares: dict[str, float] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    used_norms: dict[str, float] = field(default_factory=dict)
    updated: list[int] = field(default_factory=list)
    # By kind and by tensor, the L2 distance from a reference run's.
    distances: dict[str, dict[str, float]] = field(default_factory=dict)
    replicas: Replicas = field(default_factory=dict)


@dataclass
class RankReport:
    is_attached: bool
    can_follow: bool = True
    # The elements of each tensor that it owns, in the model's order.
    sizes: dict[str, int] = field(default_factory=dict)
    trained: set[str] = field(default_factory=set)
    starting_digests: dict[str, str] = field(default_factory=dict)
    starting_replicas: Replicas = field(default_factory=dict)
    wrappers: set[str] = field(default_factory=set)
    dtypes: dict[str, set[str]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    controls: list[str] = field(default_factory=list)
    # What the control has set to 0.
    drop_rates: set[float] = field(default_factory=set)
    unread: Obstacles = field(default_factory=dict)
    unwritten: Obstacles = field(default_factory=dict)

    def saw_dtype(self, role: str, dtype: object) -> None:
        self.dtypes.setdefault(role, set()).add(str(dtype).removeprefix("torch."))


def replicas_of(slots: Iterable[Slot]) -> Replicas:
    parts = {slot.name: slot.replica() for slot in slots if slot.unread_weight is None}
    return {name: (shard, digests.checksum(name, part)) for name, (shard, part) in parts.items()}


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


def _distances(by_rank: list[StepReport], kind: str) -> dict[str, float | str]:
    each = (report.distances.get(kind, {}) for report in by_rank)
    return {name: _for_json(gap) for distances in each for name, gap in distances.items()}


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
                "gradient_distances": _distances(by_rank, GRADIENTS),
                "updated_distances": _distances(by_rank, UPDATED),
            }
        )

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
    return {
        "is_attached": by_rank[0].is_attached,
        "can_follow": all(report.can_follow for report in by_rank),
        "tensors": tensors,
        "drop_rates": sorted({rate for report in by_rank for rate in report.drop_rates}),
        "unequal_at_start": list(_unequal_copies(it.starting_replicas for it in by_rank)),
        "unread": joined([report.unread for report in by_rank]),
        "unwritten": joined([report.unwritten for report in by_rank]),
    }
