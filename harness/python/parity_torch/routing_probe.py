"""A step's routing in the built-in engine's form, so that it can make the same choices."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from .routers import Decided
from .tokens import Tokens

# The engine's scores are a sigmoid and a small bias. Logits, and scores with a mask, are not.
LEAST_POSITIVE_SHARE = 0.99


class _Layer(NamedTuple):
    keys: Tensor
    scores: Tensor
    choices: Tensor


def _layers(calls: list[Decided]) -> dict[str, list[_Layer]]:
    """A router may choose groups first. Its first call has the scores, and its last the experts."""
    passes: dict[str, list[_Layer]] = {}
    for call in calls:
        number = re.search(r"\b\d+\b", call.site.module)
        if number is None or call.site.module.endswith("]"):
            continue
        own = passes.setdefault(number[0], [])
        if call.site.occurrence == 0 or not own:
            own.append(_Layer(call.keys, call.scores, call.choices))
        else:
            own[-1] = own[-1]._replace(choices=call.choices)
    return passes


def tensors(by_rank: list[list[Decided]], batch: Tokens) -> dict[str, Tensor]:
    """`N.scores` and `N.choices`, with a row for each token of `batch`. Empty if one is missing."""
    found = {}
    wanted = batch.keys.flatten()
    for number, passes in _layers([call for calls in by_rank for call in calls]).items():
        keys, scores, choices = (torch.cat(parts) for parts in zip(*passes, strict=True))
        keys, order = keys.sort(stable=True)
        places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        is_sigmoid = (scores > 0).float().mean() >= LEAST_POSITIVE_SHARE
        if not torch.equal(keys[places], wanted) or not is_sigmoid:
            return {}
        found[f"{number}.scores"] = scores[order[places]]
        found[f"{number}.choices"] = choices[order[places]].sort().values.float()
    return found
