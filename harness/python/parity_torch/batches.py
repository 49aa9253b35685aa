"""The rows that a model is called with, whatever their padding, packing and order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import digests
from .arguments import tensors_in
from .layouts import local
from .settings import IGNORED
from .tokens import KEY_MASK, NO_KEY, Tokens


@dataclass
class Batch:
    """What one rank has seen in one step."""

    # The length of each distinct row, by its digest.
    rows: dict[int, int] = field(default_factory=dict)
    # Targets that count, or else tokens. None if the rows are not of tokens.
    tokens: int | None = None

    def add_rows(self, rows: Tensor) -> list[int]:
        """Returns their digests."""
        each = digests.of_rows(rows)
        self.rows.update(dict.fromkeys(each, rows.shape[-1]))
        return each

    def count(self, tokens: int) -> None:
        self.tokens = (self.tokens or 0) + tokens

    def add_call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Tokens | None:
        arguments = dict(tensors_in("", [*args, kwargs]))
        first = arguments.get("input_ids", next(iter(arguments.values()), None))
        # What needs a gradient is an earlier stage's output.
        if first is None or first.requires_grad or first.numel() == 0 or first.is_complex():
            return None
        first = local(first)
        rows = first.reshape(len(first) if first.dim() > 1 else 1, -1)
        if rows.is_floating_point():
            return Tokens(
                torch.tensor(self.add_rows(rows), device="cpu")[:, None] & KEY_MASK, False
            )

        def beside(name: str) -> Tensor | None:
            other = arguments.get(name)
            return local(other).cpu() if other is not None and other.shape == rows.shape else None

        rows = rows.cpu()
        keys = torch.full_like(rows, NO_KEY, dtype=torch.long)
        for index, places in _documents(rows, beside("attention_mask"), beside("position_ids")):
            (digest,) = self.add_rows(rows[index, places][None])
            keys[index, places] = digests.of_tokens(digest, len(places)) & KEY_MASK
        labels = beside("labels")
        self.count(int((keys != NO_KEY if labels is None else labels != IGNORED).sum()))
        return Tokens(keys)


def _documents(
    rows: Tensor, mask: Tensor | None, positions: Tensor | None
) -> Iterator[tuple[int, Tensor]]:
    """The row and the places of each. One has no padding, and ends where positions start again."""
    for index, row in enumerate(rows):
        kept = torch.ones_like(row, dtype=torch.bool) if mask is None else mask[index] != 0
        starts = []
        if positions is not None:
            starts = (positions[index][kept] == 0).nonzero().flatten().tolist()
        documents = kept.nonzero().flatten().tensor_split(starts)
        yield from ((index, places) for places in documents if len(places))
