"""DeepSpeed: ZeRO 0 to 3, its optimizers for bf16 and fp16, and its pipeline."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..layouts import Flat
from ..model import Model
from ..patching import Function, when_imported, wrap
from ..reports import RankReport
from ..slots import Slot

if TYPE_CHECKING:
    from ..run import AttachedRun

MUON_UNDER_ZERO = "under ZeRO, Muon has already turned it into an update"


def install(run: "AttachedRun") -> None:
    def build(original: Function, engine: Any, /, *args: object, **kwargs: object) -> None:
        original(engine, *args, **kwargs)
        # A reference model has an engine too, and no optimizer.
        if getattr(engine, "basic_optimizer", None) is None:
            return
        if isinstance(run.engine, DeepSpeed):
            run.refuse("it trains with several DeepSpeed engines, and only one can be recorded")
        run.engine = DeepSpeed(engine)
        run.forget_model()

    def step(original: Function, engine: Any, /, *args: object, **kwargs: object) -> object:
        if not isinstance(run.engine, DeepSpeed) or not run.has_gradients():
            return original(engine, *args, **kwargs)
        run.note_clip_norm(engine.gradient_clipping())
        scale = run.engine.loss_scale()
        run.before_update(run.slots(), scale, has_scaler=scale != 1)
        result = original(engine, *args, **kwargs)
        run.after_update(run.slots())
        return result

    def patch(module: ModuleType) -> None:
        wrap(module.DeepSpeedEngine, "__init__", build)
        wrap(module.DeepSpeedEngine, "_take_model_step", step)

    when_imported("deepspeed.runtime.engine", patch)


class DeepSpeed:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def loss_scale(self) -> float:
        optimizer = self._engine.optimizer
        scaler = getattr(self._engine, "torch_autocast_z0_gradscaler", None)
        scaler = scaler or getattr(optimizer, "torch_autocast_gradscaler", None)
        if scaler:
            return float(scaler.get_scale())
        if not self._engine.fp16_enabled():
            return 1.0
        return float(getattr(optimizer, "loss_scale_config", optimizer).cur_scale)

    def slots(self, called: nn.Module | None, report: RankReport) -> tuple[Model, list[Slot]]:
        engine = self._engine
        report.wrappers.add(f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}")
        if engine.pipeline_parallelism:
            report.wrappers.add(f"DeepSpeed pipeline of {engine.num_stages}")
        model = Model([engine.module])
        builders = _builders(engine.optimizer)
        slots = []
        for name, parameter in model.parameters():
            build = builders.get(id(parameter), _unoptimized)
            slot = build(name, parameter)
            if getattr(parameter, "use_muon", False) and _runs_muon_early(engine):
                slot.unread_gradient = MUON_UNDER_ZERO
            if getattr(engine.optimizer, "swap_optimizer", False):
                slot.unread_weight = "DeepSpeed has swapped it out to disk"
            slots.append(slot)
        return model, slots


def _runs_muon_early(engine: Any) -> bool:
    is_muon = "muon" in type(engine.basic_optimizer).__name__.lower()
    return is_muon and engine.zero_optimization_stage() > 0


def _builders(optimizer: Any) -> dict[int, Function]:
    """By parameter: what makes its slot, from a name and that parameter."""
    builders: dict[int, Function] = {}

    def add(parameter: Tensor, kind: Function, **parts: object) -> None:
        builders[id(parameter)] = lambda name, it: kind(name, it, **parts)

    if hasattr(optimizer, "fp32_partitioned_groups_flat"):
        for group in optimizer.fp16_groups:
            for parameter in group:
                add(parameter, Stage3Slot, optimizer=optimizer)
    elif hasattr(optimizer, "single_partition_of_fp32_groups"):
        flats = optimizer.single_partition_of_fp32_groups
        for group, flat in zip(optimizer.bit16_groups, flats, strict=True):
            for parameter in group:
                add(parameter, FragmentSlot, flat=flat, sums=None)
    elif hasattr(optimizer, "fp32_groups_flat_partition"):
        parts = optimizer.fp32_groups_flat_partition, optimizer.fp32_groups_gradients
        for group, flat, sums in zip(optimizer.bf16_groups, *parts, strict=True):
            for parameter, own in zip(group, sums, strict=True):
                add(parameter, FragmentSlot, flat=flat, sums=own)
    elif hasattr(optimizer, "fp32_groups_flat"):
        for group, flat in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            start = 0
            for parameter in group:
                add(parameter, CopiedSlot, flat=flat, start=start)
                start += parameter.numel()
    elif hasattr(optimizer, "fp32_groups"):
        for group, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            for parameter, master in zip(group, masters, strict=True):
                add(parameter, CopiedSlot, flat=master, start=0)
    return builders


def _unoptimized(name: str, parameter: Any) -> Slot:
    if not hasattr(parameter, "ds_tensor"):
        return Slot(name, parameter)
    return Stage3Slot(name, parameter, None)


class MasterInFlat(Slot):
    """Its master weight is a span of one of the optimizer's flat tensors."""

    def __init__(
        self, name: str, parameter: Tensor, layout: Flat, flat: Tensor, span: slice
    ) -> None:
        super().__init__(name, parameter, layout)
        self._flat = flat
        self._span = span

    def handles(self) -> list[Tensor]:
        return [self._flat]

    def weight(self) -> Tensor:
        return self._flat.detach().view(-1)[self._span]

    def used_gradient(self) -> Tensor | None:
        return None if self._flat.grad is None else self._flat.grad.view(-1)[self._span]

    def replica(self) -> tuple[list[int], Tensor]:
        return [], self.parameter.detach()

    def refresh(self, whole: Tensor) -> None:
        self.parameter.data.copy_(whole.to(self._flat.dtype))


class CopiedSlot(MasterInFlat):
    """Without ZeRO, each rank has a whole master copy."""

    def __init__(self, name: str, parameter: Tensor, flat: Tensor, start: int) -> None:
        layout = Flat(tuple(parameter.shape), 0, None, parameter.device)
        super().__init__(name, parameter, layout, flat, slice(start, start + parameter.numel()))

    def gradient(self) -> Tensor | None:
        return self.parameter.grad


class FragmentSlot(MasterInFlat):
    """ZeRO 1 and 2, and the bf16 optimizer, whose fp32 `sums` of gradients are whole."""

    def __init__(self, name: str, parameter: Any, flat: Tensor, sums: Tensor | None) -> None:
        self._mapping = parameter._hp_mapping
        self._sums = sums
        start, span = 0, slice(0, 0)
        if self._mapping is not None:
            start = self._mapping.lp_fragment_address.start
            address = self._mapping.hp_fragment_address
            span = slice(address.start, address.start + address.numel)
        layout = Flat(tuple(parameter.shape), start, parameter._dp_group, parameter.device)
        super().__init__(name, parameter, layout, flat, span)

    def gradient(self) -> Tensor | None:
        if self._mapping is None:
            return None
        if self._sums is not None:
            return self.layout.cut(self._sums, self.weight())
        index = self.parameter._index_in_param_group  # type: ignore[attr-defined]
        fragment: Tensor = self._mapping.get_lp_grad_fragment(index)
        return fragment

    def write_gradient(self, whole: Tensor) -> None:
        if self._sums is not None:
            # The norm is taken of all of it, on every rank.
            self._sums.data.copy_(whole.view(self._sums.shape))
        else:
            super().write_gradient(whole)


class Stage3Slot(MasterInFlat):
    """Each rank has an equal, padded part of every weight. A frozen one has no `optimizer`."""

    def __init__(self, name: str, parameter: Any, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._part: Tensor = parameter.ds_tensor
        group = parameter.ds_process_group
        size = parameter.ds_tensor.ds_numel
        start = min(size * dist.get_rank(group), parameter.ds_numel)
        self._count = min(size, parameter.ds_numel - start)
        flat, offset = self._part, 0
        if optimizer is not None:
            index, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
            flat = optimizer.fp32_partitioned_groups_flat[index]
        device = torch.device("cuda") if dist.get_backend(group) == "nccl" else parameter.device
        layout = Flat(tuple(parameter.ds_shape), start, group or dist.group.WORLD, device)
        super().__init__(name, parameter, layout, flat, slice(offset, offset + self._count))

    def is_trained(self) -> bool:
        return self._optimizer is not None

    def gradient(self) -> Tensor | None:
        part, _ = self._optimizer._get_fp32_grad_state_partition(self.parameter, True)
        gradient: Tensor = part.view(-1)[: self._count]
        return gradient

    def replica(self) -> tuple[list[int], Tensor]:
        part = self._part.detach()[: self._count]
        return self.layout.shard(part), part

    def refresh(self, whole: Tensor) -> None:
        whole = whole.to(self._flat.dtype)
        self._write(self._part.detach()[: self._count], whole)
        # A small weight stays gathered.
        if self.parameter.numel() > 0:
            self.parameter.data.copy_(whole)
