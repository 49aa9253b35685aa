"""Looks inside the passes of a trainer that calls the recorder itself."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from . import observe
from .batches import Batch
from .collectives import TRACER
from .passes import Passes
from .reports import RankReport
from .watch import Watch


class Inside:
    def __init__(self, report: RankReport, names: Mapping[int, str]) -> None:
        """`names` has each of the model's modules, by its id."""
        self.autocasts: set[torch.dtype] = set()
        # Present from a step's first batch until its gradients are read.
        self.current: Watch | None = None
        self._report = report
        self._names = names
        self._has_seen_graph = False
        Passes(self).install()

    def is_training(self) -> bool:
        return self.current is not None

    def watch(self) -> Watch | None:
        return self.current

    def forward(self, entry: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        TRACER.phase = "forward"
        is_model = isinstance(entry, nn.Module) and self._names.get(id(entry)) == ""
        if self.current is not None and is_model:
            self.current.start_batch(Batch().add_call(args, kwargs))

    def backward(self, output: Tensor, is_loss: bool) -> None:
        if self.current is None:
            return
        TRACER.phase = "backward"
        if not self._has_seen_graph:
            self._has_seen_graph = True
            observe.describe_graph(output, self.autocasts, self._report)
        if is_loss:
            self.current.before_backward(output, 1.0)
