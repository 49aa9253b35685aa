"""Follows an attached script through its steps, from what the hooks tell it.

A step starts with a forward pass that keeps a graph. It ends at the first such pass after an
optimizer has stepped, so that it takes in several optimizers, and whatever is done to the weights
after them.
"""

import gc
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from . import adapters, controls, digests, meeting, observe
from .collectives import TRACER
from .layouts import Layout, local
from .ledger import Ledger
from .model import Model, adopt_strays
from .orders import Orders
from .record_folder import RecordFolder
from .reports import RankReport
from .slots import Slot
from .watch import Watch

# How long a script gets to clean up after its last step.
EXIT_SECONDS = 20.0
# How long rank 0 waits for the others, when the script has ended by itself.
LATE_RANK_SECONDS = 30.0
MOST_IDLE_UPDATES = 16


@dataclass
class Progress:
    """Of the step that is under way."""

    backward_passes: int = 0
    updates: int = 0
    # The module, or the compiled function, whose arguments are the batch.
    entry: object = None
    # Each weight that has been updated, and after how many backward passes.
    updated: dict[str, int] = field(default_factory=dict)

    def not_updated(self, slots: list[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot.name not in self.updated]


class AttachedRun:
    def __init__(self, orders: Orders, steps: int, out: Path, signs: Path) -> None:
        self._orders = orders
        self._steps = steps
        self._out = out
        self._signs = signs
        self.report = RankReport(is_attached=True)
        self.report.controls = [name for name, is_on in vars(orders.controls).items() if is_on]
        self.autocasts: set[torch.dtype] = set()
        # What the loss is multiplied by on its way to backward.
        self.loss_scale = 1.0
        # Set by a framework that makes the whole update in one call, and tells of it itself.
        self.engine: adapters.Engine | None = None
        # Inside an optimizer's step. One that evaluates the model again there is left to it.
        self.is_updating = False

        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._model: Model | None = None
        self._slots: list[Slot] = []
        self._by_handle: dict[int, list[Slot]] = {}
        self._ledger: Ledger | None = None
        self._progress: Progress | None = None
        self._process = os.getpid()
        self._rank = 0
        self._ranks = 1
        self._has_met = False
        self._idle_updates = 0
        self._is_over = False
        self._is_stopping = False
        # What earlier steps show of where a step ends.
        self._updates_per_step: int | None = None
        self._weights_after_update: list[int] | None = None

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append(weakref.ref(optimizer))
        self.forget_model()

    def forget_model(self) -> None:
        """Until its first backward pass, a script may still be building its model."""
        if self._is_unsettled():
            self._ledger = self._progress = self._model = None

    def _is_unsettled(self) -> bool:
        if self._ledger is None or self._progress is None:
            return self._ledger is None
        return len(self._ledger.steps) == 1 and self._progress.backward_passes == 0

    def is_training(self) -> bool:
        """Whether a forward pass could be part of a step."""
        is_ready = bool(self._optimizers) and not self.is_updating
        return (is_ready and not self._is_over) or self._is_stopping

    def forward(self, entry: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if self._is_stopping:
            # The script has caught its SystemExit, and would train on.
            _exit_now()
        called = entry if isinstance(entry, nn.Module) else None
        if called is not None and next(called.parameters(), None) is None:
            return
        # Such a function may be an optimizer's step.
        if called is None and not args and not kwargs:
            return
        if called is not None and self._is_unsettled() and self._wraps_model(called):
            self.forget_model()
        if self._progress is not None and self._progress.updates:
            self._end_step()
        ledger, progress = self._begin_step(called)
        if progress.entry is None:
            progress.entry = entry
        TRACER.phase = "forward"
        if progress.entry is entry:
            tokens = ledger.step.batch.add_call(args, kwargs)
            if ledger.watch is not None:
                ledger.watch.start_batch(tokens)

    def watch(self) -> Watch | None:
        """Of the step that is under way, if it has one."""
        if self._ledger is None or self._progress is None or not self.is_training():
            return None
        return self._ledger.watch

    def _wraps_model(self, called: nn.Module) -> bool:
        known = {id(module) for _, module in self._model.modules} if self._model else set()
        return id(called) not in known and any(id(it) in known for it in called.modules())

    def backward(self, output: Tensor, is_loss: bool) -> None:
        if not self._optimizers or self._is_over or self.is_updating:
            return
        ledger, progress = self._begin_step(None)
        if ledger.forget_unused_gradients():
            ledger.step.early_clips.append(progress.backward_passes)
        progress.backward_passes += 1
        ledger.before_backward(self._slots, progress.backward_passes)
        TRACER.phase = "backward"
        if ledger.step.step == 1 and progress.backward_passes == 1:
            observe.describe_graph(output, self.autocasts, self.report)
        if is_loss:
            self.report.saw_dtype("loss", output.dtype)
            scale = self.engine.loss_scale() if self.engine else self.loss_scale
            ledger.step.loss = (ledger.step.loss or 0.0) + float(Layout().gather(output)) / scale
            if ledger.watch is not None:
                ledger.watch.before_backward(output, scale)

    def slots_of(self, handles: Iterable[Tensor]) -> list[Slot]:
        """In the model's order, which every rank shares."""
        found = {id(slot) for handle in handles for slot in self._by_handle.get(id(handle), ())}
        return [slot for slot in self._slots if id(slot) in found]

    def slots(self) -> list[Slot]:
        return self._slots

    def has_gradients(self) -> bool:
        return self._progress is not None and self._progress.backward_passes > 0

    def clip(self, slots: list[Slot], max_norm: float | None) -> bool | None:
        """Returns whether the leader's gradients are finite, if any were taken."""
        if self._ledger is None or self._progress is None or not self.has_gradients():
            return None
        if max_norm is not None and math.isfinite(max_norm):
            self._ledger.step.clip_norm = max_norm
        early = self._orders.early_clips.get(self._ledger.step.step, [])
        if self._orders.after_clipping or self._progress.backward_passes in early:
            return None
        self._meet()
        TRACER.phase = "clip"
        self._ledger.step.reads_early |= bool(slots)
        return self._ledger.read_gradients(self._progress.not_updated(slots), 1.0)

    def is_skipped_by_leader(self) -> bool:
        return self._ledger is not None and self._ledger.step.step in self._orders.skipped_steps

    def update_without_backward(self) -> None:
        """A framework may do that once or twice, to build its optimizer's state."""
        self._idle_updates += self._ledger is not None and not self._has_met
        if self._idle_updates > MOST_IDLE_UPDATES:
            self.refuse("its optimizer steps, and it never calls `backward`")

    def before_update(self, slots: list[Slot], scale: float, has_scaler: bool) -> bool | None:
        """Reads the gradients that no clipping has. Returns as `clip` does."""
        if self._ledger is None or self._progress is None:
            return None
        self._meet()
        TRACER.phase = "optimizer"
        self._ledger.shadow.before_update()
        if self._ledger.step.step == 1 and not self.report.starting_replicas:
            self._ledger.read_start(self._slots)
        self._ledger.step.has_scaler |= has_scaler
        passes = self._progress.backward_passes
        again = [it.name for it in slots if self._progress.updated.get(it.name, passes) < passes]
        if again and self._orders.follows:
            self.refuse(
                f"it updates {again[0]} from two backward passes with no forward pass between "
                "them, and a shadow run can follow only one; compare with `--expect bitwise`"
            )
        return self._ledger.read_gradients(self._progress.not_updated(slots), scale)

    def note_clip_norm(self, max_norm: float) -> None:
        if self._ledger is not None and max_norm > 0:
            self._ledger.step.clip_norm = max_norm

    def use_gradients(self, optimizer: Optimizer, scale: float) -> None:
        if self._ledger is None:
            return
        observe.describe_optimizer(optimizer, self._ledger.step)
        held = held_by([optimizer])
        self._ledger.read_used_gradients(self.slots_of(held), scale)
        if self.engine is None and any(id(tensor) not in self._by_handle for tensor in held):
            self.refuse("an optimizer holds weights that were not there at the first step")

    def after_update(self, slots: list[Slot]) -> None:
        if self._ledger is None or self._progress is None:
            return
        self._ledger.mark_used(slots)
        TRACER.phase = "metrics"
        self._progress.updates += 1
        for slot in slots:
            self._progress.updated.setdefault(slot.name, self._progress.backward_passes)
        step = self._ledger.step.step
        if self.engine is not None:
            self._end_step()
        elif self._progress.entry is None and self._has_stepped_all():
            # No forward pass can be seen, so the next step has to start here.
            self._end_step()
            self._begin_step(None)
        elif step == self._steps - 1:
            self._weights_after_update = self._checksums()
        elif 1 < step == self._steps and self._has_stepped_all() and not self._has_late_changes():
            # The next forward pass may never come, or not on every stage of a pipeline.
            self._end_step()

    def _checksums(self) -> list[int]:
        """Of this rank's parts of the master weights, which a replica may only be a copy of."""
        readable = (slot for slot in self._slots if slot.unread_weight is None)
        return [digests.checksum(slot.name, local(slot.weight())) for slot in readable]

    def _has_late_changes(self) -> bool:
        """Whether any rank changed a weight after its optimizers, in the step before the last."""
        return any(meeting.collect(self._signs, "late", range(self._ranks), math.inf))

    def _has_stepped_all(self) -> bool:
        due = self._updates_per_step or len(self._live_optimizers())
        return self._progress is not None and self._progress.updates >= due

    def _live_optimizers(self) -> list[Optimizer]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    def _begin_step(self, called: nn.Module | None) -> tuple[Ledger, Progress]:
        """Unless one is under way."""
        ledger = self._ledger = self._ledger or self._find_model(called)
        if self._progress is None:
            self._progress = Progress()
            ledger.begin(self._model.names() if self._model else {})
            # Without a forward pass to come before, step 1's weights are written too late.
            if ledger.shadow.writes() and self._model is not None:
                adapters.prepare_for_writing(self._model)
                ledger.shadow.begin(ledger.step.step, self._slots)
            if ledger.step.step == 1:
                ledger.copy_start(self._slots)
                # A shadow's calls are those of its command's own run.
                if self._ranks > 1 and not self._orders.follows:
                    self.report.collectives = TRACER.start()
        return ledger, self._progress

    def _find_model(self, called: nn.Module | None) -> Ledger:
        if dist.is_available() and dist.is_initialized():
            self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        held = held_by(self._live_optimizers())
        if self.engine is None:
            self._model = Model.holding(held, called)
            self._slots = adapters.slots(self._model, self.report)
            adopt_strays(self._slots, held)
        else:
            self._model, self._slots = self.engine.slots(called, self.report)
        self._by_handle = {}
        for slot in self._slots:
            slot.name = self._orders.names.get(slot.name, slot.name)
            for handle in slot.handles():
                self._by_handle.setdefault(id(handle), []).append(slot)
        modules = [module for _, module in self._model.modules]
        if self._orders.controls.no_dropout:
            self.report.drop_rates |= controls.zero_drop_rates(modules)
        observe.describe(self._model.modules, self._slots, self.report)
        return Ledger(self._orders, self._out, self._rank, self.report)

    def _meet(self) -> None:
        """Settles which rank reports each tensor. Pipeline stages first get here together."""
        if self._has_met or self._ledger is None:
            return
        self._has_met = True
        try:
            (self._signs / f"training-{self._rank}").touch(exist_ok=False)
        except FileExistsError:
            self.refuse(
                "several of its processes train, and they are not ranks of one process group; "
                "call torch.distributed.init_process_group, or compare one training at a time"
            )
        meeting.post(self._signs, "names", self._rank, [slot.name for slot in self._slots])
        for names in meeting.collect(self._signs, "names", range(self._rank), math.inf):
            self._ledger.not_owned.update(names)

    def _end_step(self, may_stop: bool = True) -> None:
        if self._ledger is None or self._progress is None:
            return
        TRACER.stop()
        self._updates_per_step = self._progress.updates
        if self._ledger.step.step == self._steps - 1:
            earlier = self._weights_after_update
            has_changed = earlier is not None and earlier != self._checksums()
            meeting.post(self._signs, "late", self._rank, has_changed)
        self._ledger.end(self._slots, has_copies=self._ranks > 1)
        self._progress = None
        if may_stop and self._ledger.step.step >= self._steps:
            self._finish(math.inf)
            # A launcher may end every rank as soon as one of them has ended.
            meeting.collect(self._signs, "written", range(1), math.inf)
            self._stop()

    def script_ends(self) -> None:
        """Leaves a record of the steps that it took."""
        if self._is_over or not self._has_met or os.getpid() != self._process:
            return
        if self._progress is not None and self._progress.updates:
            self._end_step(may_stop=False)
        # This rank may be ending in failure, and its own last words are then what matters.
        with suppress(TimeoutError):
            self._finish(LATE_RANK_SECONDS)

    def _finish(self, patience: float) -> None:
        self._is_over = True
        steps = []
        if self._ledger is not None:
            self._ledger.writers.wait()
            steps = self._ledger.steps
        if self._progress is not None:
            steps = steps[:-1]
        TRACER.close(has_seen_next_step=len(steps) > 1)
        meeting.post(self._signs, "report", self._rank, (self.report, steps))
        if self._rank > 0:
            return
        posted = meeting.collect(self._signs, "report", range(self._ranks), patience)
        folder = RecordFolder(self._out)
        for by_rank in zip(*(steps for _, steps in posted), strict=False):
            if all(step.loss is None for step in by_rank):
                self.refuse("it calls backward on no scalar, so its loss is not known")
            folder.add_step(list(by_rank))
        if steps:
            folder.write([report for report, _ in posted])
        meeting.post(self._signs, "written", 0, None)

    def _stop(self) -> NoReturn:
        self._is_stopping = True
        watchdog = threading.Timer(EXIT_SECONDS, _exit_now)
        watchdog.daemon = True
        watchdog.start()
        # Python would look through all of torch's objects as it exits, several times over.
        gc.freeze()
        raise SystemExit(0)

    def refuse(self, problem: str) -> NoReturn:
        """Ends a run that cannot be recorded. `parity` shows the problem."""
        self._is_over = True
        (self._signs / "problem").write_text(problem, encoding="utf-8")
        _exit_now(1)


def held_by(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    groups = [group for it in optimizers for group in getattr(it, "param_groups", ())]
    return [tensor for group in groups for tensor in group["params"]]


def _exit_now(status: int = 0) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
