"""Records which experts each token goes to, and sends a shadow's tokens to the leader's.

A router is known by its call of `topk`, on scores that have a row for each token.
"""

from collections import defaultdict
from dataclasses import dataclass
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
            self._sites[site] = keys, torch.cat([decisions for _, decisions in parts])[order]

    def apply(self, site: Site, keys: Tensor, own: Tensor) -> Tensor:
        """`own` decisions, but for the tokens that the leader has too."""
        known, decisions = self._sites.get(site.name(), (keys[:0], own))
        if len(known) == 0:
            return own
        places = torch.searchsorted(known, keys).clamp(max=len(known) - 1)
        is_known = (known[places] == keys) & (keys != NO_KEY)
        theirs = torch.where(is_known[:, None], decisions[places], own)
        # A layout may order its tokens in a way that their keys do not follow.
        gaps = theirs[is_known, 0] - own[is_known, 0]
        spread = decisions[:, 0].std(correction=0)
        return theirs if gaps.square().mean().sqrt() <= MOST_SCORE_GAP * spread else own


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
        if scores.shape[-1] > MOST_EXPERTS or scores.dim() < 2:
            return None
        # An auxiliary loss may route all layers' tokens again, one layer after another.
        layers = 1 if tokens.table(scores) else len(scores) // tokens.keys.numel()
        if layers == 0 or len(scores) % layers:
            return None
        chosen = []
        for layer, parts in enumerate(zip(scores.chunk(layers), own.chunk(layers), strict=True)):
            module = f"{site.module}[{layer}]" if layers > 1 else site.module
            chosen.append(self._choose(Site(SCORES, module, site.occurrence), tokens, *parts))
        pinned = torch.cat(chosen)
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
        rows = own.reshape(len(keys), -1)
        scored = Site(SCORES, site.module, site.occurrence, values.shape[1])
        chosen = Site(CHOICES, site.module, site.occurrence, rows.shape[1])
        self._samples.add(scored, keys, values)
        decisions = torch.cat([values.amax(1, keepdim=True).float(), rows.float()], 1).cpu()
        self._samples.add_all(chosen, keys, decisions)
        if self.decided is not None:
            self.decided.append(Decided(site, keys, values.float().cpu().clone(), rows.cpu()))
        if self._pins is None:
            return own
        theirs = self._pins.apply(chosen, keys, decisions)[:, 1:].to(own).view(own.shape)
        # An index past the end is of another model, which the gradients will show.
        theirs = theirs.clamp(max=scores.shape[-1] - 1)
        has_flipped = (theirs.sort().values != own.sort().values).any(-1, keepdim=True)
        flips = self._flips.setdefault(scored.name(), Flips())
        if has_flipped.any():
            worst = [scores.float().gather(-1, it).amin(-1, keepdim=True) for it in (own, theirs)]
            flips.tokens += int(has_flipped.sum())
            flips.margin = max(flips.margin, float((worst[0] - worst[1])[has_flipped].max()))
        return torch.where(has_flipped, theirs, own)
