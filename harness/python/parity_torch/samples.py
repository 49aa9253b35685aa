"""Keeps a small sample of what passes between modules, and the same tokens in every layout."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from . import digests
from .tensor_files import SAMPLES, save
from .tokens import NO_KEY, with_keys

# Those with the lowest keys are kept, so two arms have at least so many in common.
MOST_TOKENS = 128
# A wider row is folded to this width, with random signs, which keeps its distances.
MOST_CHANNELS = 128
# The samples of so many microbatches are cut down to one at a time.
MOST_UNMERGED = 4


@dataclass(frozen=True)
class Site:
    """A place in a step. docs/your-trainer.md lists the kinds."""

    kind: str
    module: str
    # Tells apart what one module does several times in a pass.
    occurrence: int = 0
    # Before folding. A shard of the channels is another site than the whole.
    width: int = 1

    def name(self) -> str:
        return f"{self.kind}|{self.width}|{self.occurrence}|{self.module}"


@dataclass
class _Rows:
    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)


@cache
def _signs(count: int, device: torch.device) -> Tensor:
    """The built-in engine has the same."""
    return (2 * (digests.of_places(count) & 1) - 1).to(device, torch.float32)


def _folded(values: Tensor) -> Tensor:
    if values.shape[1] <= MOST_CHANNELS:
        return values * _signs(values.shape[1], values.device)
    lacking = -values.shape[1] % MOST_CHANNELS
    padded = F.pad(values, (0, lacking)) if lacking else values
    signed = padded * _signs(padded.shape[1], padded.device)
    return signed.view(len(values), -1, MOST_CHANNELS).sum(1)


def _lowest(keys: Tensor, most: int | None) -> Tensor:
    order = keys.argsort(stable=True)
    return order[keys[order] != NO_KEY][:most]


class Samples:
    """One rank's, at one step. Sites keep the order in which they were first met."""

    def __init__(self) -> None:
        self._sampled: dict[Site, _Rows] = {}
        self._whole: dict[Site, _Rows] = {}
        self._latest = torch.empty(0, dtype=torch.long, device="cpu")
        self._lowest_keys = self._places = self._latest

    def add(self, site: Site, keys: Tensor, values: Tensor) -> None:
        """`values` has a row for each key."""
        if not torch.equal(keys, self._latest):
            self._latest = keys
            self._places = _lowest(keys, MOST_TOKENS)
            self._lowest_keys = keys[self._places]
        self._places = self._places.to(values.device)
        rows = self._sampled.setdefault(site, _Rows())
        rows.keys.append(self._lowest_keys)
        chosen = values.index_select(0, self._places)
        # A mask's infinities say nothing, and the gradients show any that matter.
        rows.values.append(_folded(chosen.float().nan_to_num(0.0, 0.0, 0.0)))
        if len(rows.keys) == MOST_UNMERGED:
            _merge(rows, MOST_TOKENS)

    def add_all(self, site: Site, keys: Tensor, values: Tensor) -> None:
        """For values so few that every token's are kept."""
        rows = self._whole.setdefault(site, _Rows())
        rows.keys.append(keys)
        rows.values.append(values.to("cpu", torch.float32, copy=True))

    def save(self, out: Path, step: int, rank: int) -> None:
        for rows in self._sampled.values():
            if len(rows.keys) > 1:
                _merge(rows, MOST_TOKENS)
        for rows in self._whole.values():
            _merge(rows, None)
        sites = enumerate((self._sampled | self._whole).items())
        tables = {
            f"{rank}|{order}|{site.name()}": with_keys(rows.keys[0], rows.values[0])
            for order, (site, rows) in sites
        }
        if tables:
            save(tables, out / SAMPLES / f"step-{step}.rank{rank}.safetensors")


def _merge(rows: _Rows, most: int | None) -> None:
    keys = torch.cat(rows.keys)
    values = torch.cat(rows.values)
    places = _lowest(keys, most)
    rows.keys = [keys[places]]
    rows.values = [values[places.to(values.device, non_blocking=True)]]
