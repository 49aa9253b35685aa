"""Arithmetic on tensors of any shape and dtype, in few passes over their memory."""

import math

import torch
from torch import Tensor

TABLE_WIDTH = 1024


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


def norm(tensor: Tensor) -> float:
    return math.sqrt(square_sum(tensor))
