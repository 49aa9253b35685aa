"""Where each framework keeps its weights and gradients.

Plain modules, DDP, FSDP2 and DTensors need no more than a `Slot`.
"""

from typing import TYPE_CHECKING, Protocol

from torch import nn

from ..model import Model, class_names
from ..patching import Function
from ..reports import RankReport
from ..slots import Slot
from . import deepspeed, fsdp1, megatron, transformers

if TYPE_CHECKING:
    from ..run import AttachedRun


class Engine(Protocol):
    """A framework that reduces, unscales, clips and updates in one call of its own."""

    def slots(self, called: nn.Module | None, report: RankReport) -> tuple[Model, list[Slot]]: ...

    def loss_scale(self) -> float: ...


def install(run: "AttachedRun", around_backward: Function) -> None:
    deepspeed.install(run)
    megatron.install(run, around_backward)


def slots(model: Model, report: RankReport) -> list[Slot]:
    found = fsdp1.slots(model)
    for name, parameter in model.parameters():
        if not fsdp1.is_flattened(parameter):
            layout = transformers.layout(name, parameter, model, report)
            found.append(Slot(name, parameter, layout))
    return found


def prepare_for_writing(model: Model) -> None:
    """After an evaluation, FSDP2 may still hold whole weights, and would go on with them."""
    for _, module in model.modules:
        if "FSDPModule" in class_names(module):
            module.reshard()  # type: ignore[operator]
