"""Hashes of tensors. Those of weights and rows are the built-in engine's, to the bit."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from .tensor_files import memory_of
from .vectors import as_table, as_vector

# Elements hashed at once, which bounds the size of the 64-bit temporaries.
PIECE = 1 << 20


def _signed(value: int) -> int:
    return value - (1 << 64)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """As an unsigned number is shifted right."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _mix(x: Tensor) -> Tensor:
    """The SplitMix64 finaliser."""
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def _bits(values: Tensor) -> Tensor:
    if not values.is_floating_point():
        return values.long()
    # Adding zero turns -0 into 0.
    return (values.float() + 0.0).contiguous().view(torch.int32).long() & 0xFFFFFFFF


def _sum_rows(values: Tensor, start: int = 0) -> Tensor:
    """For each row, the wrapping sum of a hash of each element's position and bits."""
    at = torch.arange(start + 1, start + 1 + values.shape[-1], device=values.device)
    return _mix(((at << 32) | (at >> 32)) ^ _bits(values)).sum(-1)


def of_rows(rows: Tensor) -> list[int]:
    return _mix(_sum_rows(rows)).tolist()


def of_places(count: int) -> Tensor:
    return _mix(torch.arange(1, count + 1, device="cpu"))


def of_tokens(row: int, length: int) -> Tensor:
    """A hash for each token of the row with this digest."""
    return _mix(of_places(length) ^ row)


def added(shares: Iterable[int]) -> str:
    """Joins digests in a way that their order does not change."""
    return f"{sum(shares) % 2**64:016x}"


def of_weight(weight: Tensor) -> str:
    values = weight.reshape(-1)
    starts = range(0, len(values), PIECE)
    return added(int(_sum_rows(values[at : at + PIECE], at)) for at in starts)


def checksum(name: str, tensor: Tensor) -> int:
    """Tells equal bits from others, at the speed of memory and on the tensor's own device.

    The bits are laid out as a table, and the sums of its rows and of its columns are hashed.
    """
    values = as_vector(tensor)
    # Two elements are read as one word, which must be aligned.
    table, rest = as_table(values.clone() if values.storage_offset() % 2 else values)
    words = table.view(torch.int64)
    hashed = torch.cat([words.sum(0), words.sum(1), rest.view(torch.int32).long()]).cpu()
    digest = hashlib.sha256(name.encode())
    digest.update(memory_of(hashed))
    return int.from_bytes(digest.digest()[:8], "little")
