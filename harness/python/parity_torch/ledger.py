"""Reads an attached run's weights and gradients into its reports and its tensor files."""

import math
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from . import digests
from .layouts import local
from .orders import Orders
from .parts import PartKeeper, excerpt
from .reports import RankReport, StepReport, replicas_of
from .shadow import Shadow
from .slots import Slot, place_for_copies
from .tensor_files import GRADIENTS, UPDATED, WEIGHTS, StepWriter
from .vectors import norm, square_sum
from .watch import SAMPLED_STEPS, Watch
from .workers import Workers

# Forward may change a frozen weight, such as a codebook. Of a large model, the smallest are copied.
MOST_FROZEN_BYTES = 1 << 30


class Ledger:
    """Every rank makes every call, since reading a sharded tensor takes all of them."""

    def __init__(self, orders: Orders, out: Path, rank: int, report: RankReport) -> None:
        self._orders = orders
        self._out = out
        self._rank = rank
        self._report = report
        self.shadow = Shadow(orders, report)
        self.steps: list[StepReport] = []
        # The tensors that a lower rank has too, and reports.
        self.not_owned: set[str] = set()
        self._kept_steps = orders.kept_steps
        self._equal_gradients = orders.equal_gradients
        self._start: list[tuple[Slot, Tensor]] = []
        # Of the weights that have not changed since the start.
        self._unmoved: dict[str, int] = {}
        self.writers = Workers()
        self.watch: Watch | None = None
        self._parts: PartKeeper | None = None
        self._gradients = self._writer(GRADIENTS, 1)
        # The gradients that have been read and not yet used, and where their files start.
        self._unused: set[str] = set()
        self._mark = 0

    @property
    def step(self) -> StepReport:
        return self.steps[-1]

    def _writer(self, kind: str, step: int) -> StepWriter:
        return StepWriter(self.writers, self._out, kind, step, self._rank)

    def _is_digested(self) -> bool:
        """A shadow's bits are held to another run's at its first step alone, if at all."""
        if not self._orders.follows:
            return True
        return self.step.step == 1 and self._orders.reference is None

    def _keep(self, kind: str, writer: StepWriter, name: str, whole: Tensor) -> None:
        if self._orders.reference is None:
            writer.add(name, whole)
        else:
            self.shadow.measure(kind, name, whole, self.step)

    def begin(self, names: dict[int, str]) -> None:
        """`names` has each module's, by its id."""
        self.steps.append(StepReport(len(self.steps) + 1))
        self.step.is_kept = self.step.step <= self._kept_steps
        self._gradients = self._writer(GRADIENTS, self.step.step)
        self._mark = 0
        number = self.step.step
        self.watch = None
        if self.step.is_kept or number == 1:
            samples_modules = self.step.is_kept and number <= SAMPLED_STEPS
            pins = self.shadow.pins(number)
            self.watch = Watch(names, self._report, self.step, samples_modules, pins)

    def before_backward(self, slots: list[Slot], number: int) -> None:
        """`number` counts the step's backward passes, from 1."""
        if self.step.step == 1 and self.step.is_kept and not self._orders.follows:
            self._parts = self._parts or PartKeeper(slots)
            self._parts.backward_pass = number

    def copy_start(self, slots: list[Slot]) -> None:
        """Call before the first forward pass, when not every rank can be asked for its part yet."""
        if self._orders.follows:
            # A shadow saves no starting weights, and asks only which frozen ones move.
            slots = [slot for slot in slots if not slot.is_trained()]
        built = [it for it in slots if not torch.nn.parameter.is_lazy(it.parameter)]
        readable = [it for it in built if it.unread_weight is None]
        parts = [(it, local(it.weight())) for it in readable]
        place = place_for_copies(readable)
        frozen_bytes = 0
        for slot, part in sorted(parts, key=lambda it: it[1].nbytes):
            frozen_bytes += 0 if slot.is_trained() else part.nbytes
            if slot.is_trained() or frozen_bytes <= MOST_FROZEN_BYTES:
                self._start.append((slot, part.to(place, copy=True)))

    @torch.no_grad()
    def read_start(self, slots: list[Slot]) -> None:
        """Call before the first update. A script may have changed its weights since their copy."""
        parts = [(local(slot.weight()).data, copy) for slot, copy in self._start]
        self._start = []
        parts = [(part, copy) for part, copy in parts if not torch.equal(part, copy.to(part))]
        latest = [(part, part.clone()) for part, _ in parts]
        for part, copy in parts:
            part.copy_(copy)
        self._read_start(slots)
        for part, copy in latest:
            part.copy_(copy)

    def _read_start(self, slots: list[Slot]) -> None:
        writer = self._writer(WEIGHTS, 1)
        self._report.starting_replicas = replicas_of(slots)
        for slot in slots:
            if slot.is_trained():
                self._report.trained.add(slot.name)
            if slot.unread_weight is not None:
                self._report.unread.setdefault("weights", {})[slot.name] = slot.unread_weight
                if slot.name not in self.not_owned:
                    self._report.sizes[slot.name] = 0
                continue
            whole = slot.read_weight()
            if slot.name in self.not_owned:
                continue
            self._report.sizes[slot.name] = whole.numel()
            self._unmoved[slot.name] = digests.checksum(slot.name, whole)
            if not self._orders.follows:
                writer.add(slot.name, whole)
        writer.flush()

    @torch.no_grad()
    def read_gradients(self, slots: Iterable[Slot], scale: float) -> bool | None:
        """Reads those that have not been, and then puts the leader's in their place.

        `scale` is the loss scale that they still carry. Returns whether the leader's are finite.
        """
        if self.watch is not None:
            self.watch.before_reading()
        are_finite = None
        is_skipped = self.step.step in self._orders.skipped_steps
        for slot in slots:
            if slot.unread_gradient is not None and slot.is_trained():
                self._report.unread.setdefault("gradients", {})[slot.name] = slot.unread_gradient
            if not _has_gradient(slot) or slot.name in self._unused:
                continue
            self._unused.add(slot.name)
            self._read_gradient(slot, scale)
            theirs = self.shadow.replace_gradient(slot, scale)
            if theirs is not None:
                has_overflowed = is_skipped and not math.isfinite(norm(theirs))
                are_finite = are_finite is not False and not has_overflowed
        return are_finite

    def _read_gradient(self, slot: Slot, scale: float) -> None:
        gradient = slot.gradient()
        whole = slot.read(gradient)
        if gradient is not None and gradient.numel():
            self._report.saw_dtype("gradients", gradient.dtype)
        if slot.name in self.not_owned:
            return
        if scale != 1:
            whole = whole.float() / scale
        squares = self.step.squares[slot.name] = square_sum(whole)
        if self._is_digested():
            self.step.checksums[slot.name] = digests.checksum(slot.name, whole)
        # The first that is not zero decides. It is the earliest layer's, which depends on all.
        if squares != 0 and self._equal_gradients:
            if self._equal_gradients.get(slot.name) == self.step.checksums[slot.name]:
                self._kept_steps = 0
                self.step.is_kept = False
            self._equal_gradients = {}
        if self._parts is not None:
            self.step.totals[slot.name] = excerpt(whole).cpu()
        if self.step.is_kept:
            self._keep(GRADIENTS, self._gradients, slot.name, whole)

    def forget_unused_gradients(self) -> bool:
        """For when another backward pass adds to them. Returns whether there were any."""
        if not self._unused:
            return False
        for name in self._unused:
            self.step.squares.pop(name, None)
            self.step.checksums.pop(name, None)
        self._gradients.rewind(self._mark)
        self._unused = set()
        return True

    @torch.no_grad()
    def read_used_gradients(self, slots: Iterable[Slot], scale: float) -> None:
        for slot in filter(_has_gradient, slots):
            whole = slot.read(slot.used_gradient())
            if slot.name not in self.not_owned:
                self.step.used_norms[slot.name] = norm(whole) / scale

    def mark_used(self, slots: Iterable[Slot]) -> None:
        self._unused -= {slot.name for slot in slots}
        if not self._unused:
            self._mark = self._gradients.mark()

    @torch.no_grad()
    def end(self, slots: list[Slot], has_copies: bool) -> None:
        self._gradients.flush()
        self._unused = set()
        self._end_watch()
        writer = self._writer(UPDATED, self.step.step)
        if has_copies and self._is_digested():
            self.step.replicas = replicas_of(slots)
        for slot in slots:
            if slot.unread_weight is not None:
                continue
            whole = slot.read_weight()
            if slot.name in self.not_owned:
                continue
            if self._is_digested() or not slot.is_trained():
                self._digest_weight(slot.name, whole)
            else:
                self._unmoved.pop(slot.name, None)
            if self.step.is_kept and (slot.is_trained() or slot.name not in self._unmoved):
                self._keep(UPDATED, writer, slot.name, whole)
        writer.flush()

    def _end_watch(self) -> None:
        if self._parts is not None:
            self.step.parts = self._parts.close()
        if self.watch is not None and self.step.is_kept:
            self.watch.samples.save(self._out, self.step.step, self._rank)
        self._parts = self.watch = None

    def _digest_weight(self, name: str, whole: Tensor) -> None:
        checksum = digests.checksum(name, whole)
        if self._is_digested():
            self.step.updated.append(checksum)
        if self._unmoved.get(name) != checksum:
            self._unmoved.pop(name, None)


def _has_gradient(slot: Slot) -> bool:
    return slot.is_trained() and slot.unread_weight is None and slot.unread_gradient is None
