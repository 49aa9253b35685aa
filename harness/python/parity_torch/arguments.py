"""What a call is given."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


def tensors_in(key: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Each tensor among some arguments, under its keyword, or else under its place."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested and not value.is_meta:
            yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from tensors_in(str(name), item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(f"{key}.{index}", item)
