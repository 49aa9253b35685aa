"""One weight of the model, as whole tensors that can be read and written."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .layouts import Layout, local
from .tensor_files import DTYPE_NAMES

# The share of a GPU's free memory that copies of weights may take.
SPARE_SHARE = 1 / 32


class Slot:
    """A plain parameter. An adapter says where its framework keeps each part instead."""

    def __init__(
        self,
        name: str,
        parameter: Tensor,
        layout: Layout | None = None,
        master: Tensor | None = None,
    ) -> None:
        self.name = name
        self.parameter = parameter
        self.layout = layout or Layout()
        # The copy that the optimizer updates, where that is not the parameter.
        self.master = master
        # Why its weight, or its gradient, cannot be read, if it cannot.
        self.unread_weight: str | None = None
        self.unread_gradient: str | None = None
        if parameter.dtype not in DTYPE_NAMES:
            self.unread_weight = f"it is stored as {parameter.dtype}"

    def is_trained(self) -> bool:
        return self.parameter.requires_grad

    def handles(self) -> list[Tensor]:
        """The tensors that an optimizer, or a clipping function, may be given for it."""
        return [self.parameter] if self.master is None else [self.parameter, self.master]

    def weight(self) -> Tensor:
        """This rank's part of the master weight."""
        return self.parameter if self.master is None else self.master

    def gradient(self) -> Tensor | None:
        """This rank's part of the reduced gradient."""
        own = self.weight().grad
        return self.parameter.grad if own is None else own

    def used_gradient(self) -> Tensor | None:
        """The same, as the optimizer is about to use it."""
        return self.gradient()

    def replica(self) -> tuple[list[int], Tensor]:
        """Which part this rank computes with, and that part."""
        return self.layout.shard(self.parameter), local(self.parameter)

    def refresh(self, whole: Tensor) -> None:
        """Gives a new master weight to the copies that the model computes with."""
        if self.master is not None:
            self._write(self.parameter, whole.to(self.master.dtype))

    def shape(self) -> tuple[int, ...]:
        return self.layout.shape(self.weight())

    def read_weight(self) -> Tensor:
        return self.layout.gather(self.weight())

    def read(self, gradient: Tensor | None) -> Tensor:
        """A gradient that is not there is zero. The other ranks may have theirs, and be waiting."""
        return self.layout.gather(torch.zeros_like(self.weight()) if gradient is None else gradient)

    def write_weight(self, whole: Tensor) -> None:
        self._write(self.weight(), whole)
        self.refresh(whole)

    def write_gradient(self, whole: Tensor) -> None:
        gradient = self.gradient()
        if gradient is not None:
            self._write(gradient, whole)

    def _write(self, part: Tensor, whole: Tensor) -> None:
        # Through `data`, so that autograd sees no change to a tensor that it has saved.
        local(part).data.copy_(self.layout.cut(whole, part))


def place_for_copies(slots: Iterable[Slot]) -> torch.device:
    """Where copies of this rank's weights can wait through a pass: on its GPU if that has room."""
    parts = [local(slot.weight()) for slot in slots]
    devices = {part.device for part in parts}
    if len(devices) == 1 and parts[0].is_cuda:
        free, _ = torch.cuda.mem_get_info(parts[0].device)
        if sum(part.nbytes for part in parts) <= SPARE_SHARE * free:
            return parts[0].device
    return torch.device("cpu")
