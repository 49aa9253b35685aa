"""Finds the microbatches and ranks whose part is missing from a gradient.

A few elements of each backward pass's own gradient are kept. The gradient that the step ends with
is then fitted as a sum of those parts.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .layouts import local
from .slots import Slot

ELEMENTS = 256
# With more parts than elements, any gradient would fit.
ELEMENTS_A_PART = 4
# What a fit may leave of the gradient, and what a part that is missing may seem to have in it.
MOST_RESIDUAL = 0.03
MOST_MISSING_SHARE = 0.05
# Parts that differ by less are copies, as under tensor parallelism.
COPY_TOLERANCE = 1e-2

# By tensor and by backward pass, from 1.
Parts = dict[str, dict[int, Tensor]]


def excerpt(gradient: Tensor) -> Tensor:
    values = gradient.detach().flatten()
    # An odd stride reaches every column.
    stride = max(1, len(values) // ELEMENTS) | 1
    return values[::stride][:ELEMENTS].to(torch.float32, copy=True)


class PartKeeper:
    """Hooks the weights that are whole on this rank, until it is closed."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.backward_pass = 0
        self._parts: Parts = {}
        self._hooks: list[RemovableHandle] = []
        for slot in slots:
            if slot.is_trained() and slot.unread_weight is None and slot.parameter.requires_grad:
                self._hooks.append(slot.parameter.register_hook(partial(self._keep, slot)))

    def _keep(self, slot: Slot, gradient: Tensor | None) -> None:
        if gradient is None or gradient.is_sparse or local(gradient).shape != slot.shape():
            return
        passes = self._parts.setdefault(slot.name, {})
        passes[self.backward_pass] = excerpt(local(gradient)) + passes.get(self.backward_pass, 0)

    def close(self) -> Parts:
        for hook in self._hooks:
            hook.remove()
        return {
            name: {number: part.cpu() for number, part in passes.items()}
            for name, passes in self._parts.items()
        }


def missing(total: Tensor, by_rank: list[dict[int, Tensor]]) -> list[tuple[int, int]]:
    """Each rank and backward pass whose part `total` lacks, if the others make it up."""
    parts = {(rank, at): it for rank, own in enumerate(by_rank) for at, it in own.items()}
    parts = {place: part for place, part in parts.items() if part.any()}
    if not 1 < len(parts) <= int(total.count_nonzero()) // ELEMENTS_A_PART:
        return []
    columns = torch.stack([*parts.values()], 1).double()
    if not (columns.isfinite().all() and total.isfinite().all()):
        return []
    norms = columns.norm(dim=0)
    fit = torch.linalg.lstsq(
        columns / norms, total.double()[:, None], COPY_TOLERANCE, driver="gelsd"
    )
    shares = fit.solution[:, 0] / norms
    if (columns @ shares - total).norm() > MOST_RESIDUAL * total.norm():
        return []
    is_missing = shares.abs() < MOST_MISSING_SHARE * shares.abs().max()
    return [place for place, lacks in zip(parts, is_missing, strict=True) if lacks]
