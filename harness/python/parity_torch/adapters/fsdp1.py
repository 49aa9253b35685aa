"""FullyShardedDataParallel, which joins each unit's weights into one flat tensor."""

from typing import Any

from torch import Tensor

from ..layouts import Flat
from ..model import Model, class_names
from ..slots import Slot


def is_flattened(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


class FlatSlot(Slot):
    def __init__(self, name: str, handle: Any, index: int) -> None:
        flat = handle.flat_param
        place = flat._shard_param_infos[index]
        start = place.offset_in_shard or 0
        self._span = slice(start, start + (place.numel_in_shard or 0))
        self._handle = handle
        # With `use_orig_params`, the optimizer holds these.
        self._original = flat._params[index] if flat._params else flat
        group = handle.process_group if handle.uses_sharded_strategy else None
        shape = tuple(flat._shapes[index])
        layout = Flat(shape, place.intra_param_start_idx or 0, group, handle.device)
        super().__init__(name, flat, layout)
        if flat._param_extensions[index] is not None:
            self.unread_weight = "FSDP1 has flattened a DTensor"

    def is_trained(self) -> bool:
        return bool(self._original.requires_grad)

    def handles(self) -> list[Tensor]:
        return [self._original]

    def weight(self) -> Tensor:
        # Until the first forward pass, the flat tensor is the shard.
        shard: Tensor = getattr(self.parameter, "_local_shard", self.parameter).detach()
        return shard[self._span]

    def gradient(self) -> Tensor | None:
        shard: Tensor | None = self._handle.sharded_grad
        return None if shard is None else shard[self._span]

    def replica(self) -> tuple[list[int], Tensor]:
        return self.layout.shard(self.weight()), self.weight()


def slots(model: Model) -> list[Slot]:
    prefixes = {id(module): prefix for prefix, module in reversed(model.modules)}
    found: list[Slot] = []
    for _, module in model.modules:
        handle: Any = "FullyShardedDataParallel" in class_names(module) and module._handle
        for index, info in enumerate(handle.flat_param._param_infos if handle else ()):
            found.append(FlatSlot(prefixes[id(info.module)] + info.param_name, handle, index))
    return found
