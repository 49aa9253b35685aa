"""Lets a PyTorch trainer be an arm of `parity`: its settings, its batches and its record folder.

    settings = Settings.load()
    recorder = Recorder(model, settings)
    for step in range(1, settings.steps + 1):
        inputs, targets = settings.batch(step, dp_rank, dp_size)
        recorder.saw(inputs)
        ...  # forward, backward
        recorder.before_clip()
        ...  # clip, then update at settings.learning_rate(step)
        recorder.after_update(loss, grad_norm)

Every rank makes every call.
"""

import hashlib
import json
import math
import os
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

# What a target that does not count becomes: the default of PyTorch's cross-entropy.
IGNORED = -100

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Settings:
    """The file that `parity` names in {settings} and in PARITY_SETTINGS."""

    out: Path
    checkpoint: Path | None
    tokens: Path | None
    steps: int
    schedule_steps: int
    seq_len: int
    global_batch: int
    local_batch: int
    ignore_id: int | None
    lr: float
    warmup_steps: int
    decay: str
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    clip_norm: float
    layout: str
    ranks: int
    ddp: int
    fsdp: int
    tp: int
    cp: int
    pp: int
    ep: int
    precision: str
    torch_dtype: str
    reduce_precision: str
    reshard_after_forward: bool
    microbatches: int
    sequence_parallel: bool
    loss_parallel: bool
    recompute: bool
    schedule: str
    probe_steps: list[int]

    @classmethod
    def load(cls, path: str | Path | None = None) -> "Settings":
        path = path or os.environ.get("PARITY_SETTINGS")
        if not path:
            raise SystemExit("PARITY_SETTINGS is not set: start this trainer from `parity run`")
        raw = json.loads(Path(path).read_text(encoding="utf-8"))
        if raw.get("format") != 1:
            raise SystemExit(f"{path} has format {raw.get('format')}; parity_record.py reads 1")
        if missing := [key.name for key in fields(cls) if key.name not in raw]:
            raise SystemExit(f"{path} lacks {', '.join(missing)}")
        if raw.get("resume"):
            raise SystemExit("parity_record.py does not resume: read `resume` in your own trainer")
        for key in ("out", "checkpoint", "tokens"):
            raw[key] = raw[key] and Path(raw[key])
        raw.update(betas=tuple(raw["betas"]), clip_norm=float(raw["clip_norm"]))
        return cls(**{key.name: raw[key.name] for key in fields(cls)})

    def refuse(self, *names: str) -> None:
        """Exits if one of these degrees is above 1, or one of these options is on."""
        for name in names:
            value = getattr(self, name)
            if value is True or value > 1:
                raise SystemExit(f"this trainer does not implement {name} = {json.dumps(value)}")

    def learning_rate(self, step: int) -> float:
        """The rate at a step, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        # Schedulers ask for the step after the last, even when all steps were warm-up.
        done = (step - self.warmup_steps - 1) / max(1, self.schedule_steps - self.warmup_steps)
        left = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * left[self.decay]

    def batch(self, step: int, rank: int = 0, ranks: int = 1) -> tuple[Tensor, Tensor]:
        """The inputs and targets of one data-parallel rank; by default, of the whole step."""
        if self.global_batch % ranks:
            raise ValueError(f"{ranks} ranks cannot share a batch of {self.global_batch}")
        share = self.global_batch // ranks
        sequences = (step - 1) * self.global_batch + rank * share + np.arange(share)
        starts = sequences % ((len(self._stream) - 1) // self.seq_len) * self.seq_len
        rows = torch.tensor(self._stream[starts[:, None] + np.arange(self.seq_len + 1)]).long()
        inputs, targets = rows[:, :-1].clone(), rows[:, 1:].clone()
        if self.ignore_id is not None:
            targets[targets == self.ignore_id] = IGNORED
        return inputs, targets

    def counted_targets(self, step: int) -> int:
        """What the step's summed cross-entropy is divided by."""
        return int((self.batch(step)[1] != IGNORED).sum())

    @cached_property
    def _stream(self) -> NDArray[np.int64]:
        if self.tokens is None:
            raise SystemExit("there are no tokens: give the scenario a [data] table")
        stream: NDArray[np.int64] = np.load(self.tokens, mmap_mode="r")
        if len(stream) <= self.seq_len:
            raise SystemExit(f"{len(stream)} tokens do not fill a sequence of {self.seq_len}")
        return stream


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _digest_rows(bits: NDArray[Any], start: int = 0) -> NDArray[np.uint64]:
    """For each row, the wrapping sum of a hash of each element's position and bits."""
    at = np.arange(start + 1, start + 1 + bits.shape[-1], dtype=np.uint64)
    rotated = (at << np.uint64(32)) | (at >> np.uint64(32))
    keys = np.bitwise_xor(rotated, bits.astype(np.uint64))
    sums: NDArray[np.uint64] = _mix(keys).sum(-1, dtype=np.uint64)
    return sums


def _hex(shares: Iterable[int]) -> str:
    return f"{sum(shares) % 2**64:016x}"


def _digest_weight(weight: Tensor) -> str:
    values, piece = weight.numpy().reshape(-1), 1 << 20
    # Adding zero turns -0 into 0. Pieces bound the size of the 64-bit temporaries.
    return _hex(
        int(_digest_rows((values[at : at + piece] + np.float32(0)).view(np.uint32), at))
        for at in range(0, len(values), piece)
    )


def _fingerprint(weight: Tensor) -> tuple[tuple[int, ...], bytes]:
    """Which shard of a weight this rank holds, and a hash of that shard's bits."""
    shard: tuple[int, ...] = ()
    if isinstance(weight, DTensor):
        places = zip(weight.device_mesh.get_coordinate() or (), weight.placements, strict=False)
        shard = tuple(index for index, placement in places if not placement.is_replicate())
        weight = weight.to_local()
    raw = weight.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return shard, hashlib.sha256(raw.numpy().tobytes()).digest()


def _saved_buffers(model: nn.Module) -> Iterable[tuple[str, Tensor]]:
    """The buffers that a checkpoint holds among its weights, such as a router's bias."""
    for name, buffer in model.named_buffers():
        owner, _, leaf = name.rpartition(".")
        unsaved = model.get_submodule(owner)._non_persistent_buffers_set
        if buffer.is_floating_point() and leaf not in unsaved:
            yield name, buffer


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _number(value: Tensor | float) -> float:
    return _whole(value.detach()).item() if isinstance(value, Tensor) else float(value)


def _for_json(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _from_all_ranks(mine: object) -> list[Any]:
    if not dist.is_initialized():
        return [mine]
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


class _Report(NamedTuple):
    """What one rank tells the others about a step."""

    loss: float | None
    sequences: set[int]
    fingerprints: dict[str, tuple[tuple[int, ...], bytes]]


class Recorder:
    """Writes the record folder. It only reads the training state, so it changes no result.

    `model` is a module, or this rank's pipeline stages. A parameter is a DTensor, or a plain
    tensor that is whole on each rank that has it. `export` turns whole tensors into the
    checkpoint's names and row order. With PARITY_TRACE_STEP=N, step N is profiled.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        settings: Settings,
        export: Callable[[Tensors], Tensors] = dict,
    ) -> None:
        self._stages = [model] if isinstance(model, nn.Module) else list(model)
        self._settings = settings
        self._export = export
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._step = 1
        self._sequences: set[int] = set()
        self._copies: dict[str, Tensors] | None = None
        self._digests: dict[str, dict[str, str]] = {"weights": {}, "batches": {}}
        self._drift: list[dict[str, object]] = []
        self._trace_step = int(os.environ.get("PARITY_TRACE_STEP") or 0)
        self._profiler: torch.profiler.profile | None = None

    def saw(self, inputs: Tensor) -> None:
        """Call before forward, once a batch or microbatch, with whole sequences of input ids."""
        rows = inputs.cpu().numpy().reshape(-1, inputs.shape[-1])
        self._sequences.update(_mix(_digest_rows(rows)).tolist())
        if self._step == self._trace_step and self._profiler is None:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    @torch.no_grad()
    def before_clip(self) -> None:
        """Call once a step, when the gradients are reduced and not yet clipped."""
        # Shards are copied now and gathered later, which keeps our collectives out of a trace.
        self._copies = {}
        weights, probed = self._weights(), self._step in self._settings.probe_steps
        if probed or self._step == 1:
            self._copies["weights"] = {name: w.detach().clone() for name, w in weights.items()}
        if probed:
            self._copies["grads"] = {
                name: torch.zeros_like(w) if w.grad is None else w.grad.clone()
                for name, w in weights.items()
                if w.requires_grad
            }

    @torch.no_grad()
    def after_update(self, loss: Tensor | float | None, grad_norm: Tensor | float) -> None:
        """Call after the optimizer's step.

        The loss is averaged over the ranks that give one, so it may be the global loss or this
        rank's mean. A pipeline stage that has none gives None.
        """
        if self._copies is None:
            raise RuntimeError(f"step {self._step} had no call of before_clip()")
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._path(f"trace/rank-{self._rank}.json")))
            self._profiler = None

        norm = _number(grad_norm)
        fingerprints = {name: _fingerprint(w) for name, w in self._weights().items()}
        mine = _Report(None if loss is None else _number(loss), self._sequences, fingerprints)
        reports: list[_Report] = _from_all_ranks(mine)
        for folder, tensors in self._copies.items():
            whole = self._gather(tensors, reports)
            if whole and self._step in self._settings.probe_steps:
                stage = f".rank{self._rank}" if self._rank else ""
                save_file(whole, self._path(f"{folder}/step-{self._step}{stage}.safetensors"))
            if folder == "weights" and self._step == 1:
                for part in _from_all_ranks({n: _digest_weight(w) for n, w in whole.items()}):
                    self._digests["weights"].update(part)
        if self._rank == 0:
            self._write_step(reports, norm)
        self._step += 1
        self._sequences, self._copies = set(), None

    def _weights(self) -> Tensors:
        """Looked up afresh, since FSDP swaps them. A tied weight comes once, by its first name."""
        wrappers = {"_orig_mod", "_checkpoint_wrapped_module"}
        found: Tensors = {}
        for stage in self._stages:
            stage = getattr(stage, "_orig_mod", stage)
            inner = stage.module if isinstance(stage, DistributedDataParallel) else stage
            for name, weight in [*inner.named_parameters(), *_saved_buffers(inner)]:
                found[".".join(part for part in name.split(".") if part not in wrappers)] = weight
        return found

    def _path(self, name: str) -> Path:
        path = self._settings.out / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _gather(self, tensors: Tensors, reports: list[_Report]) -> Tensors:
        """The tensors that no lower rank has, whole and exported. Every rank must take part."""
        taken = {name for report in reports[: self._rank] for name in report.fingerprints}
        mine: Tensors = {}
        for name, tensor in tensors.items():
            whole = _whole(tensor)
            if name not in taken:
                mine[name] = whole.to("cpu", torch.float32)
        exported = self._export(mine) if mine else {}
        # An export may return views of one tensor, which safetensors refuses.
        return {name: tensor.contiguous().clone() for name, tensor in exported.items()}

    def _write_step(self, reports: list[_Report], norm: float) -> None:
        """Leaves a whole record after every step, so a run that crashes can still be read."""
        if sequences := set[int]().union(*(report.sequences for report in reports)):
            self._digests["batches"][str(self._step)] = _hex(sequences)
        self._path("observed.json").write_text(json.dumps({"ranks": len(reports)}))
        self._path("digests.json").write_text(json.dumps(self._digests, indent=1))
        self._drift = self._drift or self._find_drift(reports)
        self._path("replicas.json").write_text(json.dumps(self._drift, indent=1))
        loss = statistics.mean(report.loss for report in reports if report.loss is not None)
        line = {"step": self._step, "loss": _for_json(loss), "grad_norm": _for_json(norm)}
        with self._path("metrics.jsonl").open("w" if self._step == 1 else "a") as metrics:
            metrics.write(json.dumps(line) + "\n")

    def _find_drift(self, reports: list[_Report]) -> list[dict[str, object]]:
        """Each weight whose copies differ, with two ranks that disagree."""
        first: dict[tuple[str, tuple[int, ...]], tuple[int, bytes]] = {}
        drift: dict[str, list[int]] = {}
        for rank, report in enumerate(reports):
            for name, (shard, bits) in report.fingerprints.items():
                other, expected = first.setdefault((name, shard), (rank, bits))
                if bits != expected:
                    drift.setdefault(name, [other, rank])
        return [
            {"step": self._step, "tensor": self._exported_name(name), "ranks": ranks}
            for name, ranks in drift.items()
        ]

    def _exported_name(self, name: str) -> str:
        """The checkpoint's name for a weight, where it has exactly one."""
        try:
            stand_in = torch.empty(self._weights()[name].shape, device="meta")
            (name,) = self._export({name: stand_in})
        except (KeyError, ValueError, RuntimeError):
            pass
        return name
