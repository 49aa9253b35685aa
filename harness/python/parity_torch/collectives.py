"""Traces a rank's collectives, with no profiler.

Every call reaches PyTorch's dispatcher, DDP's from C++ too, and is seen there. A handle can be
left without its wait only in Python, and is followed there.
"""

import re
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import graphs
from .arguments import tensors_in
from .patching import Function, Patches

# As the record's traces spell a call.
Event = dict[str, Any]


class Op(NamedTuple):
    kind: str
    # The place of the argument that has the unsharded size.
    whole: int = 0


OPS = {
    "allreduce_": Op("all_reduce"),
    "allreduce_coalesced_": Op("all_reduce"),
    "reduce_": Op("all_reduce"),
    "allgather_": Op("all_gather"),
    "_allgather_base_": Op("all_gather"),
    "allgather_coalesced_": Op("all_gather"),
    "allgather_into_tensor_coalesced_": Op("all_gather"),
    "reduce_scatter_": Op("reduce_scatter", 1),
    "_reduce_scatter_base_": Op("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": Op("reduce_scatter", 1),
    "alltoall_": Op("all_to_all", 1),
    "alltoall_base_": Op("all_to_all", 1),
    "broadcast_": Op("broadcast"),
    "send": Op("send"),
    "recv_": Op("recv"),
}
STARTS = (
    "allreduce allgather _allgather_base reduce_scatter _reduce_scatter_base alltoall "
    "alltoall_base broadcast"
)
WAITS = "wait get_future is_completed synchronize result block_current_stream"
DTYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int8: "int8",
    torch.uint8: "int8",
    torch.int32: "int32",
    torch.int64: "int64",
}
# By the name of a device mesh's dimension.
AXES = {"dp_replicate": "ddp", "dp_shard": "fsdp"} | {
    axis: axis for axis in ("ddp", "fsdp", "tp", "cp", "pp", "ep")
}
# A reduction of so few elements is of a loss, a count or a norm.
MOST_STATISTICS = 8
# Where wrappers reduce the gradients of weights. Elsewhere in backward, it is those of activations.
REDUCING_NODES = re.compile("AccumulateGrad|PostBackward")


class Tracer:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self.phase = "forward"
        self._is_muted = False
        self._library: torch.library.Library | None = None
        # The calls whose handles are live and not yet waited for, by the handles' ids.
        self._open: dict[int, Event] = {}
        self._starts = Patches()
        self._waits = Patches()

    def start(self) -> list[Event]:
        """Returns the list that it fills."""
        self.close(has_seen_next_step=False)
        self._events = []
        self._library = torch.library.Library("c10d", "IMPL")
        for name in filter(partial(hasattr, torch.ops.c10d), OPS):
            self._library.impl(
                name, partial(self._dispatch, name), "BackendSelect", with_keyset=True
            )
        self._starts = Patches(*((dist.ProcessGroup, it, self._start) for it in STARTS.split()))
        self._waits = Patches(*((dist.Work, it, self._wait) for it in WAITS.split()))
        self._starts.switch(True)
        self._waits.switch(True)
        return self._events

    def stop(self) -> None:
        """A handle may still be waited for in the next step."""
        if self._library is not None:
            self._library._destroy()
            self._library = None
        self._starts.switch(False)

    def close(self, has_seen_next_step: bool) -> None:
        self.stop()
        self._waits.switch(False)
        # A script may wait later for a handle that it keeps, but gradients are due by now.
        for event in self._open.values():
            if event["payload"] != "gradients" or not has_seen_next_step:
                event["wait"] = "unchecked"
        self._open = {}

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For collectives of our own."""
        was_muted, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = was_muted

    def _dispatch(self, name: str, keys: Any, *args: Any, **kwargs: Any) -> object:
        if not self._is_muted and not torch.compiler.is_compiling():
            self._note(OPS[name], args)
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        return getattr(torch.ops.c10d, name).default.redispatch(below, *args, **kwargs)

    def _note(self, op: Op, args: tuple[Any, ...]) -> None:
        boxed = next(it for it in args if isinstance(it, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(boxed)
        tensors = [tensor for _, tensor in tensors_in("", args[op.whole])]
        if group.size() == 1 or not tensors:
            return
        elements = sum(tensor.numel() for tensor in tensors)
        axis = "world" if group.size() == dist.get_world_size() else "unknown"
        self._events.append(
            {
                "phase": self.phase,
                "kind": op.kind,
                "axis": AXES.get(group.group_desc.removeprefix("mesh_"), axis),
                "dtype": DTYPES.get(tensors[0].dtype, "unknown"),
                "elements": elements,
                "unit": "",
                "payload": self._payload(op.kind, elements),
                "wait": "unchecked",
                "start_us": time.monotonic() * 1e6,
                "duration_us": 0,
            }
        )

    def _payload(self, kind: str, elements: int) -> str:
        if elements <= MOST_STATISTICS:
            return "statistics"
        if self.phase != "backward" or kind not in ("all_reduce", "reduce_scatter"):
            return "unknown"
        node = torch._C._current_autograd_node() if graphs.is_in_backward() else None
        return "gradients" if node is None or REDUCING_NODES.search(node.name()) else "activations"

    def _start(self, original: Function, /, *args: object, **kwargs: object) -> object:
        earlier = len(self._events)
        handle = original(*args, **kwargs)
        # A batch of calls has one handle for all of them.
        is_batched = bool(dist.distributed_c10d._world.pg_coalesce_state)
        if len(self._events) > earlier and handle is not None and not is_batched:
            self._open[id(handle)] = self._events[earlier]
            self._events[earlier]["wait"] = "never"
            weakref.finalize(handle, self._open.pop, id(handle), None)
        return handle

    def _wait(
        self, original: Function, handle: object, /, *args: object, **kwargs: object
    ) -> object:
        if event := self._open.pop(id(handle), None):
            event["wait"] = "waited"
        return original(handle, *args, **kwargs)


# The dispatcher is the whole process's, and so is this.
TRACER = Tracer()
