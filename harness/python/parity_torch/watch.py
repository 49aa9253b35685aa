"""Looks inside one step's passes: at each module, each router and each use of dropout.

PyTorch is patched only while a pass runs, and never inside compiled code, whose graph stays whole.
"""

import bisect
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

from . import choosing, dtypes, graphs, losses
from .arguments import tensors_in
from .layouts import local
from .patching import Function, Patches
from .reports import RankReport, StepReport
from .routers import SCORES, Pins, Routers
from .samples import Samples, Site
from .tokens import Tokens

# What passes between modules is sampled in so many steps, from the first.
SAMPLED_STEPS = 8
INPUT = "input"
OUTPUT = "output"
GRADIENT = "gradient"
# Of `dropout_p`, in scaled_dot_product_attention.
ATTENTION_RATE_POSITION = 4


class Watch:
    """Of one step. It keeps what passes between the modules only if it `samples_modules`."""

    def __init__(
        self,
        names: Mapping[int, str],
        report: RankReport,
        step: StepReport,
        samples_modules: bool,
        pins: Pins | None,
    ) -> None:
        """`names` has each module's, by its id."""
        self.samples = Samples()
        self._names = names
        self._report = report
        self._step = step
        self._samples_modules = samples_modules
        self.routers = Routers(self.samples, pins, step.flips)
        self._tokens: Tokens | None = None
        self._stack: list[str] = []
        self._occurrences = Counter[tuple[str, str]]()
        self._is_aside = False
        self._witness: losses.Witness | None = None
        # From which node of the graph on each module ran, and each batch.
        self._modules_from: list[tuple[int, str]] = [(0, "")]
        self._tokens_from: list[tuple[int, Tokens | None]] = [(0, None)]
        self._patches = Patches(
            (nn.Module, "__call__", self.call),
            *((torch, name, partial(self._choose, name)) for name in choosing.SIGNATURES),
            *((Tensor, name, partial(self._choose, name)) for name in choosing.SIGNATURES),
            (torch, "cos", self._cosine),
            (Tensor, "cos", self._cosine),
            (F, "dropout", self._dropout),
            (F, "scaled_dot_product_attention", self._attend),
        )

    def start_batch(self, tokens: Tokens | None) -> None:
        self._tokens = tokens
        self._occurrences.clear()
        self._tokens_from.append((graphs.now(), tokens))

    def watching(self) -> AbstractContextManager[None]:
        return self._patches.switched(True)

    def looking_away(self) -> AbstractContextManager[None]:
        self._report.is_partly_compiled = True
        return self._patches.switched(False)

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        was_aside, self._is_aside = self._is_aside, True
        try:
            yield
        finally:
            self._is_aside = was_aside

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """For ops of our own, which neither this, autograd nor a selective checkpoint may count."""
        has_modes = torch._C._len_torch_dispatch_stack() > 0
        without_modes = _disable_current_modes() if has_modes else nullcontext()
        with self._unwatched(), torch.no_grad(), without_modes:
            yield

    def call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        if torch.compiler.is_dynamo_compiling():
            return original(module, *args, **kwargs)
        name = self._names.get(id(module))
        # A wrapper and what it wraps share one name.
        is_new = name is not None and self._stack[-1:] != [name] and _is_first_pass()
        with self.looking_away() if _is_compiled(module) else nullcontext():
            if name is None or not is_new:
                return original(module, *args, **kwargs)
            self._sample(INPUT, name, [args, kwargs])
            with self._inside(name):
                output = original(module, *args, **kwargs)
            self._sample(OUTPUT, name, output)
            return output

    @contextmanager
    def _inside(self, name: str) -> Iterator[None]:
        self._stack.append(name)
        self._modules_from.append((graphs.now(), name))
        try:
            yield
        finally:
            self._stack.pop()
            self._modules_from.append((graphs.now(), self._module()))

    def _module(self) -> str:
        return self._stack[-1] if self._stack else ""

    def _occurrence(self, kind: str, module: str) -> int:
        self._occurrences[kind, module] += 1
        return self._occurrences[kind, module] - 1

    def _sample(self, kind: str, module: str, value: object) -> None:
        """The first tensor in `value` that has a row for each token."""
        if not self._samples_modules or self._tokens is None:
            return
        occurrence = self._occurrence(kind, module)
        with self._aside():
            for _, tensor in tensors_in("", value):
                if (table := self._tokens.table(tensor)) is not None:
                    break
            else:
                return
            self.samples.add(Site(kind, module, occurrence, table[1].shape[1]), *table)
        if kind == OUTPUT and tensor.requires_grad:
            site = Site(GRADIENT, module, occurrence, table[1].shape[1])
            tensor.register_hook(partial(self._sample_gradient, site, self._tokens))

    def _sample_gradient(self, site: Site, tokens: Tokens, gradient: Tensor | None) -> None:
        with self._aside():
            if (table := tokens.table(gradient)) is not None:
                self.samples.add(site, *table)

    def _choose(self, name: str, original: Function, /, *args: Any, **kwargs: Any) -> object:
        # Another thread may be loading data.
        is_ours = not torch.compiler.is_dynamo_compiling() and (
            _is_first_pass() or graphs.is_in_backward()
        )
        if not is_ours or self._tokens is None or self._is_aside:
            return original(*args, **kwargs)
        # A torch function mode would make the same call again.
        with self._unwatched():
            result = original(*args, **kwargs)
        choice = choosing.read(name, args, kwargs, result)
        if choice is None:
            return result
        with self._aside():
            if graphs.is_in_backward():
                pinned = self.routers.choose_again(choice.scores)
            else:
                site = Site(SCORES, self._module(), self._occurrence(SCORES, self._module()))
                self._note_router(choice.scores)
                scores = choice.scores.detach()
                pinned = self.routers.choose(site, self._tokens, scores, choice.indices)
        if pinned is None:
            return result
        return choosing.rebuilt(result, choice._replace(indices=pinned))

    def _note_router(self, scores: Tensor) -> None:
        """The model itself chooses among words, for its accuracy."""
        if self._step.step == 1 and self._module():
            for op, dtype in dtypes.of_router(scores):
                self._note_dtype(op, self._module(), dtype)

    def _cosine(self, original: Function, /, *args: Any, **kwargs: Any) -> object:
        """Rotary angles get no gradient, and so are not in the graph."""
        cosines = original(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and _is_first_pass():
            self._note_dtype("cosine", self._module(), cosines.dtype.to_real())
        return cosines

    def _dropout(self, original: Function, /, *args: Any, **kwargs: Any) -> object:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        if not torch.compiler.is_dynamo_compiling() and given.get("training", True):
            self._note_dropout(given.get("p", 0.5))
        return original(*args, **kwargs)

    def _attend(self, original: Function, /, *args: Any, **kwargs: Any) -> object:
        if not torch.compiler.is_dynamo_compiling():
            rates = args[ATTENTION_RATE_POSITION:] or [kwargs.get("dropout_p", 0.0)]
            self._note_dropout(rates[0])
        return original(*args, **kwargs)

    def _note_dropout(self, rate: float) -> None:
        if rate > 0:
            self._report.drop_rates.add(float(rate))

    def before_backward(self, loss: Tensor, scale: float) -> None:
        """`scale` is the loss scale that `loss` carries."""
        if self._step.step == 1 and not self._step.microbatches:
            self._note_dtypes(loss)
        self.before_reading()
        self._witness = losses.Witness(loss)
        with self._aside():
            microbatch = losses.Microbatch(float(local(loss)) / scale)
            self._step.microbatches.append(microbatch)
            tokens_at = partial(_at, self._tokens_from)
            losses.take_apart(loss, scale, microbatch, self.samples, tokens_at)

    def after_backward(self) -> None:
        if self._witness is not None:
            self._witness.after_backward()

    def before_reading(self) -> None:
        """Call before the gradients are read, or added to."""
        witness, self._witness = self._witness, None
        self._step.changes_gradients |= witness is not None and witness.has_changed()

    def _note_dtypes(self, loss: Tensor) -> None:
        for node in graphs.nodes(loss):
            if op := dtypes.op_of(node):
                for dtype in graphs.dtypes_of(node):
                    self._note_dtype(op, _at(self._modules_from, node._sequence_nr()), dtype)

    def _note_dtype(self, op: str, module: str, dtype: torch.dtype) -> None:
        self._report.op_dtypes.add((op, module, dtypes.name_of(dtype)))


def _at(changes: list[tuple[int, Any]], node: int) -> Any:
    """What held when this node of the graph was made."""
    return changes[bisect.bisect_right(changes, node, key=lambda change: change[0]) - 1][1]


def _is_first_pass() -> bool:
    """Not a recomputation, a replica on another thread, or the inside of a `vmap`."""
    is_main = threading.current_thread() is threading.main_thread()
    is_transformed = torch._C._are_functorch_transforms_active()
    return is_main and not graphs.is_in_backward() and not is_transformed


def _is_compiled(module: nn.Module) -> bool:
    return (
        "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
    )
