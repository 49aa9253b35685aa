"""Takes a loss apart: each token's cross-entropy, the weight that it gets, and what else is added.

All of it is read from what autograd has saved, so nothing is computed twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from . import graphs
from .layouts import local
from .samples import Samples, Site
from .tokens import NO_KEY, Tokens
from .vectors import square_sum

LOSS = "loss"
CROSS_ENTROPIES = ("NllLossBackward0", "NllLoss2DBackward0")
# The cross-entropy is near the end of a graph, or is not all of the loss anyway.
MOST_NODES = 200
# PyTorch's number for a reduction by the mean.
MEAN = 1


@dataclass
class Microbatch:
    """One backward pass of one rank, without any loss scale."""

    loss: float
    # The tokens whose cross-entropy counts.
    targets: int = 0
    # What that is multiplied by, summed over them.
    weights: float = 0.0
    weight_squares: float = 0.0
    # The part of the loss that they make up.
    cross_entropy: float = 0.0


def take_apart(
    loss: Tensor,
    scale: float,
    microbatch: Microbatch,
    samples: Samples,
    tokens_at: Callable[[int], Tokens | None],
) -> None:
    """Call before backward, which then fills in `microbatch`."""
    if loss.grad_fn is not None:
        loss.grad_fn.register_prehook(partial(_weigh_root, microbatch, loss.output_nr))
    for node in graphs.nodes(loss, MOST_NODES):
        if node.name() in CROSS_ENTROPIES and _is_readable(node):
            term = _CrossEntropy(node, scale, microbatch, samples, tokens_at(node._sequence_nr()))
            node.register_prehook(term.weigh)


def _weigh_root(microbatch: Microbatch, output: int, gradients: tuple[Tensor | None, ...]) -> None:
    """A script may give backward a gradient of its own, or scale that in a hook."""
    if (gradient := gradients[output]) is not None:
        microbatch.loss *= float(local(gradient))


class Witness:
    """One weight, whose gradient tells whether the script changes any between backward passes."""

    def __init__(self, loss: Tensor) -> None:
        leaves = (node.variable for node in graphs.nodes(loss) if hasattr(node, "variable"))
        self._weight: Tensor | None = next(leaves, None)
        self._squares: float | None = None

    def _read(self) -> float | None:
        gradient = None if self._weight is None else self._weight.grad
        return None if gradient is None else square_sum(local(gradient).to_dense())

    def after_backward(self) -> None:
        self._squares = self._read()

    def has_changed(self) -> bool:
        return self._squares is not None and self._squares != self._read()


def _is_readable(node: graphs.Node) -> bool:
    """Unpacking what a checkpoint has dropped would run its forward pass again."""
    if getattr(node._raw_saved_self, "unpack_hook", True) is not None:
        return False
    is_plain = type(node._saved_self) is Tensor and node._saved_self.dim() > 1
    return is_plain and node._saved_weight is None


class _CrossEntropy:
    def __init__(
        self,
        node: graphs.Node,
        scale: float,
        microbatch: Microbatch,
        samples: Samples,
        tokens: Tokens | None,
    ) -> None:
        targets = node._saved_target.long()
        # Autograd gives a negative index as an unsigned one.
        ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
        self._is_counted = targets != ignored
        places = targets.where(self._is_counted, 0).unsqueeze(1)
        self._losses = -node._saved_self.detach().gather(1, places).squeeze(1).float()
        self._divisor = scale * (
            float(self._is_counted.sum()) if node._saved_reduction == MEAN else 1
        )
        self._microbatch = microbatch
        self._samples = samples
        self._tokens = tokens

    def weigh(self, gradients: tuple[Tensor | None, ...]) -> None:
        if gradients[0] is None or self._divisor == 0:
            return
        weights = (gradients[0].detach().float() * self._is_counted / self._divisor).cpu().flatten()
        losses = self._losses.cpu().flatten()
        counts = weights != 0
        self._microbatch.targets += int(counts.sum())
        self._microbatch.weights += float(weights.double().sum())
        self._microbatch.weight_squares += float(weights.double().square().sum())
        self._microbatch.cross_entropy += float((weights.double() * losses)[counts].sum())
        if self._tokens is None:
            return
        if table := self._tokens.table(losses) or self._tokens.but_last().table(losses):
            keys, values = table
            self._samples.add_all(Site(LOSS, ""), torch.where(counts, keys, NO_KEY), values)
