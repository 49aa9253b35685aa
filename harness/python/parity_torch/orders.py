"""What `parity` asks of one run. docs/compare.md says what each run is for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Controls:
    """What is changed in both arms, so that they can be compared."""

    seed: bool = False
    deterministic: bool = False
    no_dropout: bool = False
    no_shuffle: bool = False


@dataclass(frozen=True)
class Perturbation:
    """Relative sizes of the noise that stands for rounding. The other sign gives its opposite."""

    weights: float
    gradients: float
    # Tells one draw of it from another.
    seed: int = 0


@dataclass(frozen=True)
class Orders:
    controls: Controls = Controls()
    # How many steps, from the first, keep whole gradients and the weights that they lead to.
    kept_steps: int = 0
    # The baseline's checksums at step 1. A run that has them too is likely to need no tensors.
    equal_gradients: dict[str, int] = field(default_factory=dict)
    # A record folder, whose starting weights take the place of this run's own.
    leader: Path | None = None
    # Whether to take the leader's weights and gradients at every kept step too.
    follows: bool = False
    perturbation: Perturbation | None = None
    # A record folder. The run keeps its distances from the tensors there, in place of its own.
    reference: Path | None = None
    # Whether gradients are read as the optimizer gets them, since one arm clips by hand.
    after_clipping: bool = False
    # By step: after how many backward passes this command clips gradients that are not yet final.
    early_clips: dict[int, list[int]] = field(default_factory=dict)
    # Those that the leader's loss scaler skipped.
    skipped_steps: tuple[int, ...] = ()
    # What the other arm calls those of this one's tensors that it names otherwise.
    names: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "Orders":
        return cls(
            controls=Controls(**raw["controls"]),
            kept_steps=raw["kept_steps"],
            equal_gradients=raw["equal_gradients"],
            leader=raw["leader"] and Path(raw["leader"]),
            follows=raw["follows"],
            perturbation=raw["perturbation"] and Perturbation(**raw["perturbation"]),
            reference=raw["reference"] and Path(raw["reference"]),
            after_clipping=raw["after_clipping"],
            early_clips={int(step): passes for step, passes in raw["early_clips"].items()},
            skipped_steps=tuple(raw["skipped_steps"]),
            names=raw["names"],
        )
