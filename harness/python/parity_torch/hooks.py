"""Patches PyTorch, so that an `AttachedRun` hears of its passes, of clipping and of the update.

These serve plain loops, DDP, accelerate, the Trainer and Lightning alike.
"""

import atexit
import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import adapters
from .passes import Passes, uncompiled
from .patching import Function, when_imported, wrap
from .run import AttachedRun, held_by
from .slots import Slot

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install(run: AttachedRun) -> None:
    passes = Passes(run)
    passes.install()
    updates = Updates(run)
    updates.install()
    adapters.install(run, passes.around_backward)
    _watch_for_the_end(run)


class Updates:
    """Clipping, loss scalers and optimizers."""

    def __init__(self, run: AttachedRun) -> None:
        self._run = run
        # The optimizers whose `step` is running, outermost first. One may wrap another.
        self._stepping: list[Optimizer] = []
        self._is_in_scaler = False
        self._is_in_closure = False
        # What the leader's gradients were, when this step's clipping took them.
        self._leader_is_finite: bool | None = None

    def install(self) -> None:
        wrap(Optimizer, "__init__", self._build_optimizer)
        register_optimizer_step_pre_hook(uncompiled(self._before_step))
        register_optimizer_step_post_hook(uncompiled(self._after_step))
        for owner in (nn.utils, nn.utils.clip_grad):
            wrap(owner, "clip_grad_norm_", self._clip_parameters)
            wrap(owner, "clip_grad_value_", self._clip_parameters)
        wrap(nn.utils, "clip_grads_with_norm_", self._clip_parameters)
        wrap(nn.utils, "get_total_norm", self._take_norm)
        when_imported(
            "torch.distributed.fsdp.fully_sharded_data_parallel",
            lambda module: wrap(
                module.FullyShardedDataParallel, "clip_grad_norm_", self._clip_fsdp
            ),
        )
        wrap(GradScaler, "scale", self._scale_loss)
        wrap(GradScaler, "step", self._step_scaler)

    def _build_optimizer(
        self, original: Function, optimizer: Optimizer, /, *args: object, **kwargs: object
    ) -> None:
        original(optimizer, *args, **kwargs)
        self._run.add_optimizer(optimizer)

    def _clip(self, slots: list[Slot], max_norm: object, clip: Callable[[], object]) -> object:
        if self._run.engine is not None:
            return clip()
        limit = float(max_norm) if isinstance(max_norm, int | float) else None
        is_finite = self._run.clip(slots, limit)
        if is_finite is not None:
            self._leader_is_finite = is_finite and self._leader_is_finite is not False
        result = clip()
        if self._stepping and not self._is_in_closure and self._run.has_gradients():
            # This optimizer clips inside its step.
            self._run.use_gradients(self._stepping[0], 1.0)
        return result

    @uncompiled
    def _clip_parameters(
        self,
        original: Function,
        /,
        parameters: Tensor | Iterable[Tensor],
        *args: object,
        **kwargs: object,
    ) -> object:
        listed = _listed(parameters)
        limit = args[0] if args else kwargs.get("max_norm")
        max_norm = None if "value" in original.__name__ else limit
        clip = functools.partial(original, listed, *args, **kwargs)
        return self._clip(self._run.slots_of(listed), max_norm, clip)

    @uncompiled
    def _take_norm(
        self,
        original: Function,
        /,
        tensors: Tensor | Iterable[Tensor],
        *args: object,
        **kwargs: object,
    ) -> object:
        """The norm that clipping goes by must be of the leader's gradients too."""
        listed = _listed(tensors)
        given = set(map(id, listed))
        slots = [slot for slot in self._run.slots() if id(slot.parameter.grad) in given]
        return self._clip(slots, None, functools.partial(original, listed, *args, **kwargs))

    @uncompiled
    def _clip_fsdp(
        self,
        original: Function,
        module: nn.Module,
        /,
        max_norm: float,
        *args: object,
        **kwargs: object,
    ) -> object:
        clip = functools.partial(original, module, max_norm, *args, **kwargs)
        return self._clip(self._run.slots_of(module.parameters()), max_norm, clip)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:
            return args, kwargs
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._gradients_are_ready(optimizer)
            return args, kwargs

        calls = itertools.count()

        # Lightning runs forward and backward in here, and L-BFGS does so several times.
        @functools.wraps(closure)
        def watched() -> object:
            if next(calls) > 0:
                return closure()
            self._run.is_updating = False
            self._is_in_closure = True
            loss = closure()
            self._is_in_closure = False
            self._gradients_are_ready(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, kwargs | {"closure": watched}

    @uncompiled
    def _gradients_are_ready(self, optimizer: Optimizer) -> None:
        self._run.is_updating = True
        if not self._run.has_gradients():
            self._run.update_without_backward()
            return
        # A fused optimizer is handed gradients that are still scaled.
        scale = getattr(optimizer, "grad_scale", None)
        scale = float(scale) if isinstance(scale, Tensor) else 1.0
        if self._run.engine is None and not self._is_in_scaler:
            self._run.before_update(self._slots(optimizer), scale, has_scaler=False)
            # There is no scaler here to skip the step, and optimizers pass over such weights.
            for weight in held_by([optimizer]) if self._run.is_skipped_by_leader() else ():
                weight.grad = None
        self._run.use_gradients(optimizer, scale)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping.pop()
        if self._stepping:
            return
        self._run.is_updating = False
        if self._run.engine is None and not self._is_in_scaler and self._run.has_gradients():
            self._leader_is_finite = None
            self._run.after_update(self._slots(optimizer))

    def _slots(self, optimizer: Optimizer) -> list[Slot]:
        return self._run.slots_of(held_by([optimizer]))

    @uncompiled
    def _scale_loss(
        self, original: Function, scaler: GradScaler, /, *args: object, **kwargs: object
    ) -> object:
        scaled = original(scaler, *args, **kwargs)
        self._run.loss_scale = scaler.get_scale()
        return scaled

    @uncompiled
    def _step_scaler(
        self,
        original: Function,
        scaler: GradScaler,
        /,
        optimizer: Optimizer,
        *args: object,
        **kwargs: object,
    ) -> object:
        """After an overflow the optimizer is not called, and the step still counts."""
        is_ours = scaler.is_enabled() and self._run.engine is None and self._run.has_gradients()
        if not is_ours or self._stepping:
            return original(scaler, optimizer, *args, **kwargs)
        state = scaler._per_optimizer_states[id(optimizer)]
        is_unscaled = state["stage"] is OptState.UNSCALED
        slots = self._slots(optimizer)
        scale = 1.0 if is_unscaled else scaler.get_scale()
        verdicts = {self._run.before_update(slots, scale, has_scaler=True), self._leader_is_finite}
        if is_unscaled and verdicts != {None}:
            # It has already looked for an overflow, in gradients that are no longer there.
            for found in state["found_inf_per_device"].values():
                found.fill_(float(False in verdicts))
        self._is_in_scaler = True
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._is_in_scaler = False
        self._leader_is_finite = None
        self._run.after_update(slots)
        return result


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _watch_for_the_end(run: AttachedRun) -> None:
    """A script that fails must not wait for ranks that may be waiting for it."""

    def destroy(original: Function, group: object = None) -> object:
        if group in (None, dist.group.WORLD) and sys.exc_info()[0] is None:
            run.script_ends()
        return original(group)

    @atexit.register
    def exit_python() -> None:
        if getattr(sys, "last_value", None) is None:
            run.script_ends()

    wrap(dist, "destroy_process_group", destroy)
