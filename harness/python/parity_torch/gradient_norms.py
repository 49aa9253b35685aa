"""Each gradient's norm at every step of the explicit recorder, with no tensor gathered for it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .layouts import Layout, is_distributed, local
from .slots import Slot
from .vectors import square_sum


class Term(NamedTuple):
    """Of a gradient's squared norm."""

    # Equal on the ranks that hold copies of the same part.
    shard: tuple[int, ...]
    squares: float


class Terms:
    """One rank's, at one step. Nothing is communicated until they are finished."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._terms: dict[str, Term] = {}
        self._pending_sums: dict[str, Tensor] = {}
        for slot in slots:
            gradient = slot.gradient()
            if gradient is None:
                self._terms[slot.name] = Term((), 0.0)
            elif is_distributed(gradient) and any(it.is_partial() for it in gradient.placements):
                self._pending_sums[slot.name] = gradient.clone()
            else:
                squares = square_sum(local(gradient).to_dense())
                self._terms[slot.name] = Term(tuple(Layout().shard(gradient)), squares)

    def finish(self) -> dict[str, Term]:
        """Every rank must take part."""
        for name, gradient in self._pending_sums.items():
            self._terms[name] = Term((), square_sum(Layout().gather(gradient)))
        return self._terms


def exported_names(own: dict[str, Tensor], exported: dict[str, Tensor]) -> dict[str, str]:
    """The new name of each fp32 tensor that `export` has kept whole, its rows in any order."""
    names = {name: name for name in own if exported.get(name) is own[name]}
    by_content = defaultdict[tuple[int, int], list[str]](list)
    for name in exported.keys() - names.keys():
        by_content[_content(exported[name])].append(name)
    for name in own.keys() - names.keys():
        twins = by_content[_content(own[name])]
        if len(twins) == 1 and own[name].any():
            names[name] = twins[0]
    return names


def _content(tensor: Tensor) -> tuple[int, int]:
    """Equal for any order of the same values."""
    bits = tensor.float().contiguous().view(torch.int32)
    return tensor.numel(), int(bits.sum(dtype=torch.int64))
