"""Finds the ops that lose much in a coarse dtype, and yet too little for any bound to show."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import graphs

# By the name of their nodes, what a reader calls them.
OPS = {
    "SoftmaxBackward0": "softmax",
    "SafeSoftmaxBackward0": "softmax",
    "LogSoftmaxBackward0": "log-softmax",
    "LogsumexpBackward0": "log-softmax",
    "RsqrtBackward0": "norm",
}
PRODUCTS = ("MmBackward0", "AddmmBackward0", "BmmBackward0")
# A router's product is among so many nodes before its choice.
MOST_ROUTER_NODES = 32


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def op_of(node: graphs.Node) -> str | None:
    """A softmax that is written out is known by its exponential of a difference."""
    if node.name() == "ExpBackward0":
        (earlier, _), *_ = node.next_functions
        return "softmax" if earlier is not None and earlier.name() == "SubBackward0" else None
    return OPS.get(node.name())


def of_router(scores: Tensor) -> Iterator[tuple[str, torch.dtype]]:
    """The ops that have made these scores, each with its dtype."""
    for node in graphs.nodes(scores, MOST_ROUTER_NODES):
        if node.name() == "SigmoidBackward0":
            yield from (("router's sigmoid", dtype) for dtype in graphs.dtypes_of(node))
        if node.name() in PRODUCTS:
            yield from (("router's logits", dtype) for dtype in graphs.dtypes_of(node))
            return
