"""The rows that a model is called with, whatever their padding, packing and order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import digests
from .layouts import local
from .settings import IGNORED


@dataclass
class Batch:
    """What one rank has seen in one step."""

    # The length of each distinct row, by its digest.
    rows: dict[int, int] = field(default_factory=dict)
    # Targets that count, or else tokens. None if the rows are not of tokens.
    tokens: int | None = None

    def add_rows(self, rows: Tensor) -> None:
        self.rows.update(dict.fromkeys(digests.of_rows(rows), rows.shape[-1]))

    def count(self, tokens: int) -> None:
        self.tokens = (self.tokens or 0) + tokens

    def add_call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        arguments = dict(_tensors("", [*args, kwargs]))
        first = arguments.get("input_ids", next(iter(arguments.values()), None))
        # What needs a gradient is an earlier stage's output.
        if first is None or first.requires_grad or first.numel() == 0 or first.is_complex():
            return
        rows = first.reshape(len(first) if first.dim() > 1 else 1, -1)
        if rows.is_floating_point():
            self.add_rows(rows)
            return

        def beside(name: str) -> Tensor | None:
            other = arguments.get(name)
            return other.cpu() if other is not None and other.shape == rows.shape else None

        documents = list(_documents(rows.cpu(), beside("attention_mask"), beside("position_ids")))
        for document in documents:
            self.add_rows(document[None])
        labels = beside("labels")
        self.count(sum(map(len, documents)) if labels is None else int((labels != IGNORED).sum()))


def _tensors(key: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Each tensor among some arguments, under its keyword, or else under its place."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested and not value.is_meta:
            yield key, local(value) if not value.requires_grad else value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _tensors(str(name), item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _tensors(f"{key}.{index}", item)


def _documents(rows: Tensor, mask: Tensor | None, positions: Tensor | None) -> Iterator[Tensor]:
    """Each row without its padding, and cut wherever its positions start again."""
    for index, row in enumerate(rows):
        kept = torch.ones_like(row, dtype=torch.bool) if mask is None else mask[index] != 0
        starts = []
        if positions is not None:
            starts = (positions[index][kept] == 0).nonzero().flatten().tolist()
        yield from (document for document in row[kept].tensor_split(starts) if len(document))
