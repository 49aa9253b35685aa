"""Records which experts each token goes to, and sends a shadow's tokens to the leader's.

A router is known by its call of `topk` or the like, on scores that have a row for each token.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from . import digests
from .samples import Samples, Site
from .tensor_files import StepReader
from .tokens import NO_KEY, Tokens, without_keys

SCORES = "scores"
CHOICES = "choices"
# A longer row is taken for a vocabulary.
MOST_EXPERTS = 1024
# Scores that are further apart, as a share of how they vary among tokens, are of other tokens.
MOST_SCORE_GAP = 0.5


@dataclass
class Flips:
    """What pinning has changed at one site."""

    tokens: int = 0
    # By how much the run's own scores preferred its own choice, at most.
    margin: float = 0.0


class Decided(NamedTuple):
    """One call of a router, on the CPU and with a row for each token."""

    site: Site
    keys: Tensor
    scores: Tensor
    choices: Tensor


class Pins:
    """The leader's decisions at one step, by site: each token's best score, and its choices."""

    def __init__(self, reader: StepReader) -> None:
        tables = defaultdict(list)
        for name in reader.names():
            _, _, site = name.split("|", 2)
            if site.startswith(f"{CHOICES}|") and (table := reader.get(name)) is not None:
                tables[site].append(without_keys(table))
        self._sites = {}
        for site, parts in tables.items():
            keys, order = torch.cat([keys for keys, _ in parts]).sort(stable=True)
            decisions = torch.cat([decisions for _, decisions in parts])[order]
            # Equal tokens may come with other inputs, such as images, and are then not told apart.
            clashes = (keys[1:] == keys[:-1]) & (decisions[1:] != decisions[:-1]).any(1)
            is_clear = ~torch.isin(keys, keys[1:][clashes])
            self._sites[site] = keys[is_clear], decisions[is_clear]

    def find(self, site: Site, keys: Tensor, best: Tensor) -> tuple[Tensor, Tensor] | None:
        """Which of these tokens the leader has, and its choices. Each has its `best` score."""
        known, decisions = self._sites.get(site.name(), (keys[:0], best))
        if len(known) == 0:
            return None
        places = torch.searchsorted(known, keys).clamp(max=len(known) - 1)
        is_known = (known[places] == keys) & (keys != NO_KEY)
        # A layout may order its tokens in a way that their keys do not follow.
        gap = (decisions[places, 0] - best)[is_known].square().mean().sqrt()
        if not gap <= MOST_SCORE_GAP * decisions[:, 0].std(correction=0):
            return None
        return is_known, decisions[places, 1:].long()


class Routers:
    """Of one step."""

    def __init__(self, samples: Samples, pins: Pins | None, flips: dict[str, Flips]) -> None:
        # Filled, if it is made a list.
        self.decided: list[Decided] | None = None
        self._samples = samples
        self._pins = pins
        self._flips = flips
        # By a checksum of the scores, so that a recomputed pass chooses as the first did.
        self._pinned: dict[int, Tensor] = {}

    def choose(self, site: Site, tokens: Tokens, scores: Tensor, own: Tensor) -> Tensor | None:
        """Other indices than its `own`, if the leader chose others."""
        if scores.dim() < 2 or scores.shape[-1] > MOST_EXPERTS or own.numel() == 0:
            return None
        times, rest = divmod(len(scores), tokens.keys.numel())
        if tokens.table(scores):
            pinned = self._choose(site, tokens, scores, own)
        elif rest:
            return None
        elif tokens.is_text:
            # An auxiliary loss may route all layers' tokens again, one layer after another.
            sites = (replace(site, module=f"{site.module}[{it}]") for it in range(times))
            layers = zip(sites, scores.chunk(times), own.chunk(times), strict=True)
            pinned = torch.cat([self._choose(at, tokens, part, its) for at, part, its in layers])
        else:
            # Such as an image's patches.
            by_row = (it.unflatten(0, (-1, times)) for it in (scores, own))
            pinned = self._choose(site, tokens, *by_row).flatten(0, 1)
        if torch.equal(pinned, own):
            return None
        self._pinned[digests.checksum(SCORES, scores)] = pinned
        return pinned

    def choose_again(self, scores: Tensor) -> Tensor | None:
        return self._pinned.get(digests.checksum(SCORES, scores)) if self._pinned else None

    def _choose(self, site: Site, tokens: Tokens, scores: Tensor, own: Tensor) -> Tensor:
        table = tokens.table(scores)
        if table is None:
            return own
        keys, values = table
        scored = replace(site, width=values.shape[1])
        chosen = replace(scored, kind=CHOICES)
        best = values.amax(1).float().cpu()
        by_score = scores.gather(-1, own).argsort(dim=-1, descending=True, stable=True)
        ranked = own.gather(-1, by_score).reshape(len(keys), -1).cpu()
        self._samples.add(scored, keys, values)
        self._samples.add_all(chosen, keys, torch.cat([best[:, None], ranked.float()], 1))
        if self.decided is not None:
            self.decided.append(Decided(site, keys, values.float().cpu().clone(), ranked))
        if self._pins is None:
            return own
        flips = self._flips.setdefault(scored.name(), Flips())
        found = self._pins.find(chosen, keys, best)
        rows = scores.reshape(-1, scores.shape[-1]).float()
        if found is None or found[1].numel() % len(rows) or found[1].max() >= rows.shape[1]:
            return own
        is_known = found[0].repeat_interleave(len(rows) // len(keys)).to(own.device)
        leading = found[1].view(len(rows), -1).to(own.device)
        return _pin(rows, own.reshape(len(rows), -1), leading, is_known, flips).view(own.shape)


def _pin(scores: Tensor, own: Tensor, leading: Tensor, is_known: Tensor, flips: Flips) -> Tensor:
    """Each has a row for each choice that is made. The leader may have ranked more, or fewer."""
    experts = scores.shape[1]
    ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    first = torch.arange(-leading.shape[1], 0, device=own.device).expand_as(leading)
    theirs = ranks.scatter(1, leading, first).argsort(dim=1)[:, : own.shape[1]]
    # The order of all the experts is a choice too, since a script then takes the first few.
    compared = [it if own.shape[1] == experts else it.sort().values for it in (own, theirs)]
    has_flipped = is_known & (compared[0] != compared[1]).any(1)
    if has_flipped.any():
        due = scores.gather(1, own).sort(descending=True).values
        seen = scores.gather(1, theirs)
        seen = seen if own.shape[1] == experts else seen.sort(descending=True).values
        # Two masked scores are equal, and their difference is NaN.
        margins = (due - seen).abs().where(due != seen, 0).nan_to_num(math.inf, math.inf)
        flips.tokens += int(has_flipped.sum())
        flips.margin = max(flips.margin, float(margins[has_flipped].max()))
    return torch.where(has_flipped[:, None], theirs, own)
