"""Makes a run follow another's record: its weights before each step, and then its gradients."""

import zlib
from collections.abc import Callable, Container, Iterable
from functools import cache, partial

import torch
from torch import Tensor

from .layouts import local
from .orders import Orders
from .reports import RankReport, StepReport
from .routers import Pins
from .slots import Slot, place_for_copies
from .tensor_files import GRADIENTS, OWN_FORM, SAMPLES, UPDATED, WEIGHTS, StepReader
from .vectors import as_table, as_vector, norm, slope, widened, worst_row
from .workers import Workers

# Drawing costs more than all else, so the noise repeats. No row's length divides this prime.
NOISE_PERIOD = 65_537
# Each tensor's, at each step, starts at one of so many places in a single draw.
NOISE_STARTS = 1 << 20
# Between the perturbations that stand for fp32 and for any coarser format.
FINE_PERTURBATION = 2.0**-16


@cache
def _noise(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    count = NOISE_STARTS + NOISE_PERIOD
    return torch.randn(count, generator=generator, device="cpu", dtype=torch.float32).to(device)


class Shadow:
    """With no leader and no perturbation in its orders, it does nothing."""

    def __init__(self, orders: Orders, report: RankReport) -> None:
        self._orders = orders
        self._report = report
        self._open = partial(StepReader, Workers())
        self._step = 1
        self._gradients: StepReader | None = None
        # By kind, the tensors that this step's are measured against.
        self._references: dict[str, StepReader] = {}
        # Frozen weights may change too, as a moving average does.
        self._changing: Container[str] = ()
        if orders.reference is not None:
            self._changing = self._open(orders.reference, UPDATED, orders.kept_steps)
        # What takes the perturbation out of each weight again.
        self._shifts: list[tuple[Slot, Tensor]] = []

    def writes(self) -> bool:
        return self._orders.leader is not None or self._orders.perturbation is not None

    @torch.no_grad()
    def begin(self, step: int, slots: Iterable[Slot]) -> None:
        """Call before the step's first forward."""
        self._step = step
        self._gradients = None
        self._shifts = []
        slots = [slot for slot in slots if slot.unread_weight is None]
        leader = self._orders.leader
        if leader is not None and (leader / OWN_FORM).exists():
            leader /= OWN_FORM
        is_followed = self._orders.follows and step <= self._orders.kept_steps
        if leader is not None and is_followed:
            self._gradients = self._open(leader, GRADIENTS, step)
        if (reference := self._orders.reference) is not None:
            self._references = {it: self._open(reference, it, step) for it in (GRADIENTS, UPDATED)}
        if leader is not None and (step == 1 or is_followed):
            start = self._open(leader, WEIGHTS, 1)
            latest = self._open(leader, UPDATED, step - 1)
            for slot in slots:
                whole = latest.get(slot.name)
                if whole is None and (step == 1 or slot.is_trained()):
                    whole = start.get(slot.name)
                self._write(slot, "weights", slot.write_weight, whole)
        if self._orders.perturbation is not None:
            place = place_for_copies(slots)
            for slot in slots:
                self._perturb(slot, self._orders.perturbation.weights, place)

    def _perturb(self, slot: Slot, size: float, place: torch.device) -> None:
        """A weight that never changes is moved once, and stays so."""
        changes = slot.is_trained() or slot.name in self._changing
        if not isinstance(slot.parameter, torch.nn.Parameter) and not slot.is_trained():
            return
        if not changes and self._step > 1:
            return
        shift = local(slot.weight()).clone()
        whole = self._noisy(slot.read_weight(), size, f"weight {slot.name}")
        self._write(slot, "weights", slot.write_weight, whole)
        if changes:
            shift -= local(slot.weight())
            self._shifts.append((slot, shift.to(place)))

    @torch.no_grad()
    def before_update(self) -> None:
        """Takes the perturbation out, so that the update starts where the leader's did.

        The weights are not written again, since the script may have changed them too.
        """
        for slot, shift in self._shifts:
            part = local(slot.weight()).data
            part += shift.to(part.device)
        self._shifts = []

    @torch.no_grad()
    def replace_gradient(self, slot: Slot, scale: float = 1.0) -> Tensor | None:
        """Returns the leader's gradient, if it has one. `scale` is this run's loss scale."""
        whole = None if self._gradients is None else self._gradients.get(slot.name)
        if whole is None:
            return None
        whole = whole.to(slot.weight().device)
        if self._orders.perturbation is not None:
            size = self._orders.perturbation.gradients
            whole = self._noisy(whole, size, f"gradient {slot.name}")
        scaled = whole if scale == 1 else widened(whole) * scale
        self._write(slot, "gradients", slot.write_gradient, scaled)
        return whole

    def measure(self, kind: str, name: str, whole: Tensor, step: StepReport) -> None:
        """Reports how far a gradient, or a new weight, is from the reference's."""
        theirs = self._references[kind].get(name)
        if theirs is not None and theirs.shape == whole.shape:
            reference = widened(theirs.to(whole.device))
            if kind == GRADIENTS and self._is_coarse():
                gap = whole - reference
                step.slopes[name] = slope(gap, reference)
                step.worst_rows[name] = worst_row(gap, reference)
            step.distances.setdefault(kind, {})[name] = norm(reference.sub_(whole))

    def _is_coarse(self) -> bool:
        """In fp32 a gradient's distance alone is sharp enough."""
        perturbation = self._orders.perturbation
        return perturbation is not None and abs(perturbation.weights) > FINE_PERTURBATION

    def pins(self, step: int) -> Pins | None:
        """The leader's choices of experts, if this step follows it."""
        leader = self._orders.leader
        if leader is None or not self._orders.follows or step > self._orders.kept_steps:
            return None
        return Pins(self._open(leader, SAMPLES, step))

    def _noisy(self, whole: Tensor, size: float, what: str) -> Tensor:
        """Drawn for the whole tensor, so that every rank and every layout gets the same."""
        seed = self._orders.perturbation.seed if self._orders.perturbation else 0
        start = zlib.crc32(f"{seed} {self._step} {what}".encode()) % NOISE_STARTS
        count = max(1, min(whole.numel(), NOISE_PERIOD))
        noise = _noise(whole.device)[start : start + count]
        values = as_vector(whole)
        noisy = torch.empty_like(values)
        for part, out in zip(as_table(values, count), as_table(noisy, count), strict=True):
            torch.addcmul(part, part, noise[: part.shape[-1]], value=size, out=out)
        return noisy.view(whole.shape)

    def _write(
        self, slot: Slot, part: str, write: Callable[[Tensor], None], whole: Tensor | None
    ) -> None:
        # A tensor of another shape is the judge's to report.
        if whole is None or tuple(whole.shape) != slot.shape():
            return
        try:
            write(whole)
        except RuntimeError as error:
            self._report.unwritten.setdefault(part, {})[slot.name] = str(error).splitlines()[0]
