"""megatron-core, under tensor and data parallelism."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..layouts import Split
from ..model import Model
from ..patching import Function, when_imported, wrap
from ..reports import RankReport
from ..slots import Slot

if TYPE_CHECKING:
    from ..run import AttachedRun

OPTIMIZERS = ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer")


def install(run: "AttachedRun", around_backward: Function) -> None:
    megatron = Megatron()

    def build(original: Function, optimizer: Any, /, *args: object, **kwargs: object) -> None:
        original(optimizer, *args, **kwargs)
        megatron.optimizers.append(optimizer)
        run.engine = megatron
        run.forget_model()

    def step(original: Function, optimizer: Any, /, *args: object, **kwargs: object) -> object:
        if megatron.is_stepping or not run.has_gradients():
            return original(optimizer, *args, **kwargs)
        run.note_clip_norm(optimizer.config.clip_grad)
        scale = megatron.loss_scale()
        run.before_update(run.slots(), scale, has_scaler=scale != 1)
        megatron.is_stepping = True
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            megatron.is_stepping = False
        run.after_update(run.slots())
        return result

    def patch(module: ModuleType) -> None:
        wrap(module.MegatronOptimizer, "__init__", build)
        for name in OPTIMIZERS:
            wrap(getattr(module, name), "step", step)

    when_imported("megatron.core.optimizer.optimizer", patch)
    # It calls autograd's engine directly.
    when_imported(
        "megatron.core.pipeline_parallel.schedules",
        lambda module: wrap(module, "custom_backward", around_backward),
    )


class MainGradSlot(Slot):
    def gradient(self) -> Tensor | None:
        gradient: Tensor | None = getattr(self.parameter, "main_grad", self.parameter.grad)
        return gradient

    def used_gradient(self) -> Tensor | None:
        return self.weight().grad


class Megatron:
    def __init__(self) -> None:
        self.optimizers: list[Any] = []
        self.is_stepping = False

    def loss_scale(self) -> float:
        return float(self.optimizers[0].get_loss_scale())

    def slots(self, called: nn.Module | None, report: RankReport) -> tuple[Model, list[Slot]]:
        state = sys.modules["megatron.core.parallel_state"]
        group = state.get_tensor_model_parallel_group()
        report.wrappers.add(f"Megatron, tensor parallel over {group.size()}")
        obstacle = self._obstacle(state)
        model = Model.holding([], called)
        slots: list[Slot] = []
        for name, parameter in model.parameters():
            layout = _split(parameter, group)
            slots.append(
                MainGradSlot(name, parameter, layout, getattr(parameter, "main_param", None))
            )
            if obstacle is not None:
                slots[-1].unread_weight = f"there is no adapter for Megatron's {obstacle}"
        return model, slots

    def _obstacle(self, state: ModuleType) -> str | None:
        if any(type(it).__name__ == "DistributedOptimizer" for it in self.optimizers):
            return "distributed optimizer"
        if state.get_pipeline_model_parallel_world_size() > 1:
            return "pipeline"
        if state.get_expert_model_parallel_world_size() > 1:
            return "expert parallelism"
        return None


def _split(parameter: Any, group: Any) -> Split | None:
    if group.size() == 1 or not getattr(parameter, "tensor_model_parallel", False):
        return None
    return Split(parameter.partition_dim, group, parameter.partition_stride)
