"""Names each token by its document and its place there, which no layout changes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .layouts import is_distributed, local

# The key of padding.
NO_KEY = -1
# A key is stored as two fp32 values, each of which holds so many bits exactly.
HALF_KEY_BITS = 24
KEY_COLUMNS = 2
KEY_MASK = (1 << KEY_COLUMNS * HALF_KEY_BITS) - 1


@dataclass(frozen=True)
class Tokens:
    """Of one forward pass. A row that is not made of tokens, such as an image, counts as one."""

    # [rows, length], on the CPU.
    keys: Tensor
    is_text: bool = True

    def table(self, tensor: object) -> tuple[Tensor, Tensor] | None:
        """A key for each token, and `tensor` with a row for each. None if it has no such rows."""
        values = _whole(tensor)
        if values is None:
            return None
        rows, length = self.keys.shape
        if values.shape[:2] == (rows, length):
            keys = self.keys
        elif values.shape[:2] == (length, rows):
            keys = self.keys.T
        elif values.shape[:1] == (rows * length,):
            keys = self.keys
        else:
            return None
        return keys.flatten(), values.reshape(rows * length, -1)

    def but_last(self) -> "Tokens":
        """Those that have a next token to predict."""
        return Tokens(self.keys[:, :-1])


def _whole(tensor: object) -> Tensor | None:
    """Its values, if it is an ordinary floating tensor that this rank has all of."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.is_meta:
        return None
    if is_distributed(tensor) and not all(place.is_replicate() for place in tensor.placements):
        return None
    values = local(tensor)
    values = values.wait() if hasattr(values, "wait") else values
    is_plain = type(values) is Tensor and values.layout == torch.strided and not values.is_nested
    return values if is_plain and values.numel() else None


def with_keys(keys: Tensor, values: Tensor) -> Tensor:
    """One fp32 table, whose first columns are the keys."""
    halves = torch.stack([keys >> HALF_KEY_BITS, keys & ((1 << HALF_KEY_BITS) - 1)], 1)
    return torch.cat([halves.float(), values.to("cpu", torch.float32)], 1)


def without_keys(table: Tensor) -> tuple[Tensor, Tensor]:
    """Undoes `with_keys`."""
    keys = table[:, 0].long() << HALF_KEY_BITS | table[:, 1].long()
    return keys, table[:, KEY_COLUMNS:].clone()
