"""How one rank's part of a tensor lies in the whole."""

import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import TRACER

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_distributed(tensor: Tensor) -> TypeGuard["DTensor"]:
    """Without importing DTensor, which takes a second, into a script that has none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's memory, outside autograd."""
    data = tensor.detach()
    return data._local_tensor if is_distributed(data) else data


class Layout:
    """A tensor that is whole on each rank, or a DTensor, which knows its own layout."""

    def shape(self, part: Tensor) -> tuple[int, ...]:
        """Of the whole."""
        return tuple(part.shape)

    def gather(self, part: Tensor) -> Tensor:
        """The whole. Every rank that has a part must ask."""
        part = part.detach()
        if is_distributed(part):
            with TRACER.muted():
                whole = part.full_tensor()
            return whole.wait() if hasattr(whole, "wait") else whole
        return part.to_dense()

    def cut(self, whole: Tensor, part: Tensor) -> Tensor:
        """What `local(part)` would hold of `whole`. No rank is asked."""
        if not is_distributed(part):
            return whole
        from torch.distributed.tensor import Replicate, distribute_tensor

        mesh = part.device_mesh
        places = [Replicate() if place.is_partial() else place for place in part.placements]
        mine = distribute_tensor(whole, mesh, places, src_data_rank=None).to_local()
        # One term of a pending sum takes all of it, so that adding them up rounds nothing.
        for index, place in zip(mesh.get_coordinate() or (), part.placements, strict=False):
            if index > 0 and getattr(place, "reduce_op", None) == "sum":
                return torch.zeros_like(mine)
        return mine

    def shard(self, part: Tensor) -> list[int]:
        """Equal on the ranks that hold copies of the same part."""
        if not is_distributed(part):
            return []
        places = zip(part.device_mesh.get_coordinate() or (), part.placements, strict=False)
        return [index for index, place in places if not place.is_replicate()]


@dataclass
class Split(Layout):
    """Equal parts along `dim`. With several `blocks`, as in fused weights, each is split alone."""

    dim: int
    group: dist.ProcessGroup
    blocks: int = 1

    def shape(self, part: Tensor) -> tuple[int, ...]:
        shape = list(part.shape)
        shape[self.dim] *= self.group.size()
        return tuple(shape)

    def gather(self, part: Tensor) -> Tensor:
        part = part.detach().contiguous()
        parts = [torch.empty_like(part) for _ in range(self.group.size())]
        with TRACER.muted():
            dist.all_gather(parts, part, group=self.group)
        by_rank = [part.chunk(self.blocks, self.dim) for part in parts]
        by_block = zip(*by_rank, strict=True)
        return torch.cat([piece for block in by_block for piece in block], self.dim)

    def cut(self, whole: Tensor, part: Tensor) -> Tensor:
        pieces = whole.chunk(self.blocks * self.group.size(), self.dim)
        return torch.cat(pieces[self.group.rank() :: self.group.size()], self.dim)

    def shard(self, part: Tensor) -> list[int]:
        return [self.group.rank()]


@dataclass
class Flat(Layout):
    """A run of the flattened tensor, from `start`. Most ranks' runs may be empty."""

    whole_shape: tuple[int, ...]
    start: int
    group: dist.ProcessGroup | None
    # Where the group's collectives run. A part may have been offloaded from there.
    device: torch.device

    def shape(self, part: Tensor) -> tuple[int, ...]:
        return self.whole_shape

    def gather(self, part: Tensor) -> Tensor:
        whole = torch.zeros(math.prod(self.whole_shape), dtype=torch.float32, device=self.device)
        whole[self.start : self.start + part.numel()] = part.detach().reshape(-1)
        if self.group is not None:
            with TRACER.muted():
                dist.all_reduce(whole, group=self.group)
        return whole.view(self.whole_shape)

    def cut(self, whole: Tensor, part: Tensor) -> Tensor:
        return whole.reshape(-1)[self.start : self.start + part.numel()].view(part.shape)

    def shard(self, part: Tensor) -> list[int]:
        return [self.start, part.numel()]
