"""What a scenario tells a trainer: its layout, its optimizer's settings and its batches."""

import json
import math
import os
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .orders import Orders

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# What a target that does not count becomes: the default of PyTorch's cross-entropy.
IGNORED = -100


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
    # What `parity` asks of the recorder in this run. A trainer has no use for it.
    orders: Orders = field(default_factory=Orders)
    zero: int = 0
    document_end: int | None = None
    aux_loss_coef: float = 0.0
    initial_loss_scale: float = 65536.0
    loss_scale_window: int = 2000

    @classmethod
    def load(cls, path: str | Path | None = None) -> "Settings":
        path = path or os.environ.get("PARITY_SETTINGS")
        if not path:
            raise SystemExit("PARITY_SETTINGS is not set: start this trainer from `parity run`")
        raw = json.loads(Path(path).read_text(encoding="utf-8"))
        if raw.get("format") != 1:
            raise SystemExit(f"{path} has format {raw.get('format')}; parity_record.py reads 1")
        raw["orders"] = Orders.from_json(raw["orders"]) if raw.get("orders") else Orders()
        raw = _defaults() | raw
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
            is_on = (
                value != _defaults()[name] if name in _defaults() else value is True or value > 1
            )
            if is_on:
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
        sequences = (step - 1) * self.global_batch + rank * share + torch.arange(share)
        starts = sequences % ((len(self._stream) - 1) // self.seq_len) * self.seq_len
        places = starts[:, None] + torch.arange(self.seq_len + 1)
        rows = torch.tensor(self._stream[places.cpu().numpy()]).long()
        inputs, targets = rows[:, :-1].clone(), rows[:, 1:].clone()
        if self.ignore_id is not None:
            targets[targets == self.ignore_id] = IGNORED
        return inputs, targets

    def positions(self, inputs: Tensor) -> Tensor:
        """Each token's place in its document, as transformers takes them in `position_ids`."""
        places = torch.arange(inputs.shape[-1], device=inputs.device).expand_as(inputs)
        if self.document_end is None:
            return places
        follows_an_end = inputs.roll(1, dims=-1) == self.document_end
        return places - (places * follows_an_end).cummax(dim=-1).values

    def counted_targets(self, step: int) -> int:
        """What the step's summed cross-entropy is divided by."""
        return int((self.batch(step)[1] != IGNORED).sum())

    @cached_property
    def _stream(self) -> "NDArray[np.int64]":
        # Only a trainer that reads its batches from here needs NumPy.
        import numpy as np

        if self.tokens is None:
            raise SystemExit("there are no tokens: give the scenario a [data] table")
        stream: NDArray[np.int64] = np.load(self.tokens, mmap_mode="r")
        if len(stream) <= self.seq_len:
            raise SystemExit(f"{len(stream)} tokens do not fill a sequence of {self.seq_len}")
        return stream


def _defaults() -> dict[str, object]:
    """Of the settings that a file may lack."""
    return {key.name: key.default for key in fields(Settings) if key.default is not MISSING}
