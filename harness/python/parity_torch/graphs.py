"""Reads autograd's graph, which shows what a pass has done even outside any module."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Node = Any


def nodes(output: Tensor, most: int | None = None) -> Iterator[Node]:
    """The nearest to `output` first."""
    seen: set[Node] = set()
    waiting = deque([output.grad_fn])
    while waiting and len(seen) != most:
        node = waiting.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting.extend(earlier for earlier, _ in node.next_functions)


def dtypes_of(node: Node) -> set[torch.dtype]:
    """Of what its op gave in forward."""
    dtypes = {output.dtype for output in getattr(node, "_input_metadata", ())}
    return {dtype for dtype in dtypes if dtype.is_floating_point}


def now() -> int:
    """Nodes are numbered as forward makes them. This is the next one's number."""
    return int(torch._C._autograd._get_sequence_nr())


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
