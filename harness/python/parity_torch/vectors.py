"""Arithmetic on tensors of any shape and dtype, in few passes over their memory."""

import math

import torch
from torch import Tensor

TABLE_WIDTH = 1024
# Shorter rows are taken several at a time.
LEAST_ROW = 16
# No row counts as smaller than this share of the usual one.
SMALL_ROW = 0.25


def widened(tensor: Tensor) -> Tensor:
    """In fp32 at least."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def as_vector(tensor: Tensor) -> Tensor:
    return widened(tensor.detach().reshape(-1).contiguous())


def as_table(values: Tensor, width: int = TABLE_WIDTH) -> tuple[Tensor, Tensor]:
    """Whole rows of a vector, and what is left over."""
    end = len(values) - len(values) % width
    return values[:end].view(-1, width), values[end:]


def square_sum(tensor: Tensor) -> float:
    """Only short rows are summed in the tensor's own precision, so the error does not grow."""
    table, rest = as_table(as_vector(tensor))
    norms = torch.cat([torch.linalg.vector_norm(table, dim=1), rest])
    return float(norms.double().square().sum())


def slope(gap: Tensor, reference: Tensor) -> float:
    """How much of `gap` lies along `reference`, as a share of that."""
    table, rest = as_table(as_vector(gap) * as_vector(reference))
    squares = square_sum(reference)
    return float(torch.cat([table.sum(1), rest]).double().sum()) / squares if squares else 0.0


def worst_row(gap: Tensor, reference: Tensor) -> float:
    """The largest gap of a row, relative to that row. The judge's `rows.rs` measures the same."""
    last = reference.shape[-1] if reference.dim() > 1 else 1
    width = max(1, last) * math.ceil(LEAST_ROW / max(1, last))
    gaps, norms = (as_table(as_vector(it), width)[0].norm(dim=1) for it in (gap, reference))
    usual = norms[norms > 0].median()
    return float((gaps / norms.clamp(min=SMALL_ROW * usual)).max()) if usual > 0 else 0.0


def norm(tensor: Tensor) -> float:
    return math.sqrt(square_sum(tensor))
