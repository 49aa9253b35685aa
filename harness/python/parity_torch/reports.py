"""What each rank has seen."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from . import digests
from .batches import Batch
from .collectives import Event
from .gradient_norms import Term
from .losses import Microbatch
from .parts import Parts
from .routers import Flips
from .slots import Slot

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
    # The optimizers' other settings, and how many steps they have counted.
    optimizer: dict[str, set[float]] = field(default_factory=dict)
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
    # In place of `squares`, where no whole gradient was read. Every rank that has a part has one.
    terms: dict[str, Term] = field(default_factory=dict)
    used_norms: dict[str, float] = field(default_factory=dict)
    updated: list[int] = field(default_factory=list)
    # By kind and by tensor, the L2 distance from a reference run's.
    distances: dict[str, dict[str, float]] = field(default_factory=dict)
    # Of each gradient's gap from that run's: its slope along that, and its worst row.
    slopes: dict[str, float] = field(default_factory=dict)
    worst_rows: dict[str, float] = field(default_factory=dict)
    replicas: Replicas = field(default_factory=dict)
    microbatches: list[Microbatch] = field(default_factory=list)
    # Whether the script itself changed a gradient after a backward pass.
    changes_gradients: bool = False
    # By site, in a shadow.
    flips: dict[str, Flips] = field(default_factory=dict)
    # Excerpts of each backward pass's gradients, and of those that the step ended with.
    parts: Parts = field(default_factory=dict)
    totals: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class RankReport:
    is_attached: bool
    can_follow: bool = True
    # Of its starting weights before they are exported, if that changes them.
    own_form: list[int] = field(default_factory=list)
    # The elements of each tensor that it owns, in the model's order.
    sizes: dict[str, int] = field(default_factory=dict)
    trained: set[str] = field(default_factory=set)
    starting_digests: dict[str, str] = field(default_factory=dict)
    starting_replicas: Replicas = field(default_factory=dict)
    wrappers: set[str] = field(default_factory=set)
    dtypes: dict[str, set[str]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    controls: list[str] = field(default_factory=list)
    # Those that it trains with, or would but for the control.
    drop_rates: set[float] = field(default_factory=set)
    autocasts: bool = False
    is_partly_compiled: bool = False
    # Whether it computes with weights that are coarser than fp32.
    has_coarse_weights: bool = False
    # Each delicate op, the module that it is in, and its dtype.
    op_dtypes: set[tuple[str, str, str]] = field(default_factory=set)
    # By norm.
    epsilons: dict[str, float] = field(default_factory=dict)
    # By the module that has them, the rotary ones.
    frequencies: dict[str, list[float]] = field(default_factory=dict)
    # Of step 1. None if it was not traced.
    collectives: list[Event] | None = None
    unread: Obstacles = field(default_factory=dict)
    unwritten: Obstacles = field(default_factory=dict)

    def saw_dtype(self, role: str, dtype: object) -> None:
        self.dtypes.setdefault(role, set()).add(str(dtype).removeprefix("torch."))


def replicas_of(slots: Iterable[Slot]) -> Replicas:
    parts = {slot.name: slot.replica() for slot in slots if slot.unread_weight is None}
    return {name: (shard, digests.checksum(name, part)) for name, (shard, part) in parts.items()}
