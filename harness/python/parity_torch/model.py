"""Finds the model that a script trains, and names its weights as they are without wrappers."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .slots import Slot

# Children that stand for their parent.
WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
# Classes whose child `module` does.
WRAPPERS = {
    "DataParallel",
    "DistributedDataParallel",
    "DeepSpeedEngine",
    "Float16Module",
    "_BaseDataParallel",
}


def class_names(thing: object) -> set[str]:
    return {cls.__name__ for cls in type(thing).__mro__}


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module, with what the names of its own weights start with."""
    yield prefix, module
    for name, child in module.named_children():
        is_wrapped = name in WRAPPED or (name == "module" and WRAPPERS & class_names(module))
        yield from named_modules(child, prefix if is_wrapped else f"{prefix}{name}.")


class Model:
    """The modules that are trained together."""

    def __init__(self, roots: list[nn.Module]) -> None:
        """Several roots are told apart by their classes."""
        self.modules: list[tuple[str, nn.Module]] = []
        seen = Counter[str]()
        for root in roots:
            inner = [module for prefix, module in named_modules(root) if not prefix][-1]
            name = type(inner).__name__.removeprefix("FSDP")
            seen[name] += 1
            prefix = f"{name}{seen[name] if seen[name] > 1 else ''}."
            self.modules += named_modules(root, prefix if len(roots) > 1 else "")

    @classmethod
    def holding(cls, held: list[Tensor], called: nn.Module | None) -> "Model":
        """The fewest outermost modules that have the tensors which the optimizers hold."""
        tops = _outermost_modules(called)
        owned = {id(top): {id(weight) for weight in top.parameters()} for top in tops}
        callers = {id(top) for top in tops if any(it is called for it in top.modules())}
        roots: list[nn.Module] = []
        covered: set[int] = set()
        for tensor in held:
            owners = [top for top in tops if id(tensor) in owned[id(top)]]
            if owners and id(tensor) not in covered:
                roots.append(max(owners, key=lambda it: (id(it) in callers, len(owned[id(it)]))))
                covered |= owned[id(roots[-1])]
        # The optimizers may hold only copies.
        return cls(roots or [top for top in tops if id(top) in callers][:1])

    def names(self) -> dict[int, str]:
        """Of the modules, by their ids."""
        return {id(module): prefix.removesuffix(".") for prefix, module in reversed(self.modules)}

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """A tied weight comes once, by its first name."""
        seen = set()
        for prefix, module in self.modules:
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield prefix + name, parameter


def _outermost_modules(called: nn.Module | None) -> list[nn.Module]:
    """No optimizer knows its model, and no module its parent, so every live object is looked at."""
    # `isinstance` would wake proxies and lazy modules.
    live: list[Any] = [*gc.get_objects(), called]
    found = (it for it in live if issubclass(type(it), nn.Module))
    modules = {id(it): it for it in found if "_modules" in vars(it)}
    children = {id(child) for module in modules.values() for child in module.children()}
    return [module for key, module in modules.items() if key not in children]


def adopt_strays(slots: list[Slot], held: Iterable[Tensor]) -> None:
    """Finds a slot for each optimized tensor that has none: a master copy, or a lone weight."""
    held = list(held)
    known = {id(handle) for slot in slots for handle in slot.handles()}
    held_ids = set(map(id, held))
    unheld = [slot for slot in slots if not held_ids & set(map(id, slot.handles()))]
    unheld = [slot for slot in unheld if slot.is_trained()]
    strays = {id(tensor): tensor for tensor in held if id(tensor) not in known}
    for index, tensor in enumerate(strays.values()):
        original = next((slot for slot in unheld if _is_copy(tensor, slot.parameter)), None)
        if original is not None:
            original.master = tensor
            unheld.remove(original)
            continue
        slots.append(Slot(f"optimizer.{index}", tensor))
        if unheld:
            slots[-1].unread_weight = "it is in no module, and may be a flat copy of some weights"


def _is_copy(master: Tensor, parameter: Tensor) -> bool:
    return master.shape == parameter.shape and torch.equal(master.to(parameter), parameter)
