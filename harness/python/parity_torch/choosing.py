"""The functions with which a router may choose its experts."""

from typing import Any, NamedTuple

from torch import Tensor

# The names of each one's arguments, in their order.
SIGNATURES = {
    "topk": ("input", "k", "dim", "largest"),
    "sort": ("input", "dim", "descending"),
    "argsort": ("input", "dim", "descending"),
    "max": ("input", "dim"),
    "argmax": ("input", "dim"),
}


class Choice(NamedTuple):
    scores: Tensor
    # Of the best, along the last dimension, which is kept.
    indices: Tensor


def read(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> Choice | None:
    """None unless this call has chosen the highest scores along their last dimension."""
    given = dict(zip(SIGNATURES[name], args, strict=False)) | kwargs
    scores = given.get("input")
    if type(scores) is not Tensor or not scores.is_floating_point():
        return None
    dim = given.get("dim", None if name.endswith("max") else -1)
    is_highest = given.get("descending") if name.endswith("sort") else given.get("largest", True)
    if not isinstance(dim, int) or dim not in (-1, scores.dim() - 1) or not is_highest:
        return None
    indices: Any = result[1] if isinstance(result, tuple) else result
    return Choice(scores, indices if indices.dim() == scores.dim() else indices[..., None])


def rebuilt(result: object, choice: Choice) -> object:
    """What the call would have returned in place of `result`, had it made this choice."""
    if not isinstance(result, tuple):
        return choice.indices.view_as(result)  # type: ignore[arg-type]
    values = choice.scores.gather(-1, choice.indices)
    return type(result)((values.view_as(result[0]), choice.indices.view_as(result[1])))
